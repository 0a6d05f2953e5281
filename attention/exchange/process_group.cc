#include "attention/exchange/process_group.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <exception>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#ifdef DSV_CUDA
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace dsv::attention {
namespace {

// Gloo throws exceptions of its own, which callers could not tell from their own faults.
template <typename Call>
auto ReportingPeers(const Call& call) {
  try {
    return call();
  } catch (const c10::Error&) {
    throw;
  } catch (const std::exception& error) {
    C10_THROW_ERROR(DistBackendError, c10::str("lost contact with another rank: ", error.what()));
  }
}

Pending Track(c10::intrusive_ptr<c10d::Work> work) {
  return Pending([work = std::move(work)] { ReportingPeers([&] { return work->wait(); }); });
}

Pending CopyAlone(const at::Tensor& to, const at::Tensor& from) {
  to.detach().view(-1).copy_(from.detach().view(-1));
  return {};
}

c10d::ReduceOp ToReduceOp(Reduction reduction) {
  if (reduction == Reduction::kSum) return c10d::ReduceOp::SUM;
  return reduction == Reduction::kMax ? c10d::ReduceOp::MAX : c10d::ReduceOp::MIN;
}

}  // namespace

struct ProcessGroup::Backends {
  // `place` gives this member's rank in the new group, and `group_name` is unique to that group.
  Backends(c10::intrusive_ptr<c10d::Store> job_store, std::string group_name, Rendezvous place)
      : store(std::move(job_store)), name(std::move(group_name)), rendezvous(std::move(place)) {
    const auto store_for = [&](const char* backend) {
      return c10::make_intrusive<c10d::PrefixStore>(name + backend, store);
    };
    const auto gloo_options = c10d::ProcessGroupGloo::Options::create(rendezvous.timeout);
    gloo_options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(rendezvous.address)};
    gloo = c10::make_intrusive<c10d::ProcessGroupGloo>(store_for("/gloo"), rendezvous.rank,
                                                       rendezvous.ranks, gloo_options);
#ifdef DSV_CUDA
    if (rendezvous.device.is_cuda()) {
      // High priority lets transfers start beside kernels that would fill the device.
      const auto nccl_options = c10d::ProcessGroupNCCL::Options::create(true);
      nccl_options->timeout = rendezvous.timeout;
      nccl_options->group_name = name;
      nccl = c10::make_intrusive<c10d::ProcessGroupNCCL>(store_for("/nccl"), rendezvous.rank,
                                                         rendezvous.ranks, nccl_options);
    }
#endif
  }

  ~Backends() {
    if (!nccl) return;
    // An orderly end waits for collectives that a failed peer would never finish.
    if (std::uncaught_exceptions() > 0) {
      nccl->abort();
    } else {
      nccl->shutdown();
    }
  }

  c10d::Backend& For(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.is_contiguous(), "a collective got a tensor with strides ", tensor.strides(),
                "; it must be contiguous");
    TORCH_CHECK(tensor.is_cpu() || nccl, "a collective got a tensor on ", tensor.device(),
                ", but the group was made for the CPU");
    return tensor.is_cpu() ? *gloo : *nccl;
  }

  c10::intrusive_ptr<c10d::Store> store;
  std::string name;
  Rendezvous rendezvous;
  c10::intrusive_ptr<c10d::Backend> gloo;
  c10::intrusive_ptr<c10d::Backend> nccl;
  int splits = 0;
};

ProcessGroup ProcessGroup::Join(const Rendezvous& rendezvous) {
  TORCH_CHECK(rendezvous.rank >= 0 && rendezvous.rank < rendezvous.ranks, "the rank is ",
              rendezvous.rank, "; it must be at least 0 and below ", rendezvous.ranks);
  ProcessGroup group;
  if (rendezvous.ranks == 1) {
    if (rendezvous.store_fd) close(*rendezvous.store_fd);
    return group;
  }
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(rendezvous.store_port);
  options.isServer = rendezvous.rank == 0;
  options.waitWorkers = false;
  options.timeout = rendezvous.timeout;
  if (options.isServer) options.masterListenFd = rendezvous.store_fd;

  group.rank_ = rendezvous.rank;
  group.size_ = rendezvous.ranks;
  group.backends_ = ReportingPeers([&] {
    return std::make_shared<Backends>(
        c10::make_intrusive<c10d::TCPStore>(rendezvous.store_host, options), "job", rendezvous);
  });
  group.Barrier();
  return group;
}

ProcessGroup ProcessGroup::Split(int color) const {
  const at::Tensor colors = at::empty({size_}, at::kInt);
  AllGather(colors, at::tensor({color})).Wait();
  const at::Tensor members = colors == color;

  ProcessGroup part;
  part.size_ = members.sum().item<int>();
  part.rank_ = members.narrow(0, 0, rank_).sum().item<int>();
  if (part.size_ == size_) return *this;
  const std::string name = c10::str(backends_->name, "/", backends_->splits++, "-", color);
  if (part.size_ > 1) {
    Rendezvous place = backends_->rendezvous;
    place.rank = part.rank_;
    place.ranks = part.size_;
    part.backends_ =
        ReportingPeers([&] { return std::make_shared<Backends>(backends_->store, name, place); });
  }
  Barrier();  // The store must outlast every part's rendezvous.
  return part;
}

Pending ProcessGroup::AllReduce(const at::Tensor& tensor, Reduction reduction) const {
  if (!backends_) return {};
  std::vector<at::Tensor> tensors = {tensor.detach()};
  return Track(backends_->For(tensor).allreduce(tensors, {.reduceOp = ToReduceOp(reduction)}));
}

Pending ProcessGroup::Broadcast(const at::Tensor& tensor, int root) const {
  if (!backends_) return {};
  std::vector<at::Tensor> tensors = {tensor.detach()};
  return Track(backends_->For(tensor).broadcast(tensors, {.rootRank = root}));
}

Pending ProcessGroup::AllGather(const at::Tensor& whole, const at::Tensor& part) const {
  if (!backends_) return CopyAlone(whole, part);
  at::Tensor output = whole.detach().view(-1);
  at::Tensor input = part.detach().view(-1);
  return Track(backends_->For(whole)._allgather_base(output, input));
}

Pending ProcessGroup::ReduceScatter(const at::Tensor& part, const at::Tensor& whole) const {
  if (!backends_) return CopyAlone(part, whole);
  at::Tensor output = part.detach().view(-1);
  at::Tensor input = whole.detach().view(-1);
  return Track(backends_->For(whole)._reduce_scatter_base(output, input));
}

Pending ProcessGroup::AllToAll(const at::Tensor& received, const at::Tensor& sent,
                               std::vector<int64_t> receive_counts,
                               std::vector<int64_t> send_counts) const {
  if (!backends_) return CopyAlone(received, sent);
  at::Tensor output = received.detach();
  at::Tensor input = sent.detach();
  // Gloo moves from the counts, which is why they come by value.
  return Track(backends_->For(sent).alltoall_base(output, input, receive_counts, send_counts));
}

std::string ProcessGroup::BroadcastBytes(const std::string& bytes, int root) const {
  const at::Tensor size = at::tensor({static_cast<int64_t>(bytes.size())});
  Broadcast(size, root).Wait();
  std::string result = bytes;
  result.resize(size.item<int64_t>());
  if (!result.empty()) {
    // Gloo may still hold the tensor after a failure, so it owns its memory.
    const at::Tensor view = at::from_blob(result.data(), {std::ssize(result)}, at::kByte);
    const at::Tensor buffer = view.clone();
    Broadcast(buffer, root).Wait();
    view.copy_(buffer);
  }
  return result;
}

void ProcessGroup::Barrier() const { AllReduce(at::zeros({1})).Wait(); }

}  // namespace dsv::attention
