#include "worker/engine/rendezvous.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <exception>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "attention/exchange/backends.h"

#ifdef DSV_CUDA
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace dsv::trainer {
namespace {

using attention::Backends;
using attention::ProcessGroup;

void Disconnect(const Backends* backends) {
  // If an exception is propagating, abort NCCL. An orderly shutdown would wait forever for
  // collectives that a failed peer never finishes.
  if (backends->gpu && std::uncaught_exceptions() > 0) {
    backends->gpu->abort();
  } else if (backends->gpu) {
    backends->gpu->shutdown();
  }
  delete backends;
}

}  // namespace

struct Rendezvous::Store {
  c10::intrusive_ptr<c10d::Store> Under(const std::string& prefix) const {
    return c10::make_intrusive<c10d::PrefixStore>(prefix, whole);
  }

  c10::intrusive_ptr<c10d::Store> whole;
};

Rendezvous::Rendezvous(RendezvousOptions options) : options_(std::move(options)) {
  TORCH_CHECK(options_.rank >= 0 && options_.rank < options_.ranks, "the rank is ", options_.rank,
              "; it must be at least 0 and below ", options_.ranks);
  if (options_.ranks == 1) {
    if (options_.store_fd) close(*options_.store_fd);
    return;
  }
  c10d::TCPStoreOptions store;
  store.port = static_cast<uint16_t>(options_.store_port);
  store.isServer = options_.rank == 0;
  store.waitWorkers = false;
  store.timeout = options_.timeout;
  if (store.isServer) store.masterListenFd = options_.store_fd;
  all_ = attention::TranslateGlooErrors([&] {
    store_ = std::make_unique<Store>(
        Store{c10::make_intrusive<c10d::TCPStore>(options_.store_host, store)});
    return Connect("job", options_.rank, options_.ranks);
  });
  all_.Barrier();
}

Rendezvous::~Rendezvous() = default;

ProcessGroup Rendezvous::Split(int color) {
  const at::Tensor colors = at::empty({all_.size()}, at::kInt);
  all_.AllGather(colors, at::tensor({color})).Wait();
  const at::Tensor members = colors == color;
  const int ranks = members.sum().item<int>();

  const std::string name = c10::str("job/", splits_++, "-", color);
  const int rank = members.narrow(0, 0, all_.rank()).sum().item<int>();
  ProcessGroup part;
  if (ranks > 1) part = attention::TranslateGlooErrors([&] { return Connect(name, rank, ranks); });
  all_.Barrier();  // Keeps rank 0's TCPStore running until every new group has connected.
  return part;
}

ProcessGroup Rendezvous::Connect(const std::string& name, int rank, int ranks) const {
  const std::shared_ptr<Backends> backends(new Backends, Disconnect);
  const auto gloo = c10d::ProcessGroupGloo::Options::create(options_.timeout);
  gloo->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(options_.address)};
  backends->cpu =
      c10::make_intrusive<c10d::ProcessGroupGloo>(store_->Under(name + "/gloo"), rank, ranks, gloo);
#ifdef DSV_CUDA
  if (options_.device.is_cuda()) {
    // `true` asks for high-priority streams, so that transfers start even while the GPU is busy.
    const auto nccl = c10d::ProcessGroupNCCL::Options::create(true);
    nccl->timeout = options_.timeout;
    nccl->group_name = name;
    backends->gpu = c10::make_intrusive<c10d::ProcessGroupNCCL>(store_->Under(name + "/nccl"), rank,
                                                                ranks, nccl);
  }
#endif
  return ProcessGroup(backends);
}

}  // namespace dsv::trainer
