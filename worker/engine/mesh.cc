#include "worker/engine/mesh.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/system/log.h"
#include "worker/engine/device.h"

namespace dsv::trainer {
namespace {

// NCCL picks an algorithm by message size, and allocates that algorithm's buffers on first use. To
// trigger every allocation, this function runs each collective at sizes from bytes to megabytes.
void UseCollectives(const attention::ProcessGroup& group, at::Device device, bool all_to_all) {
  if (group.size() == 1) return;
  for (int64_t elements = 2; elements <= 1 << 23; elements *= 4) {
    const at::Tensor whole =
        at::zeros({group.size(), elements / group.size() + 1}, at::device(device));
    const at::Tensor part = whole[0].clone();
    group.AllReduce(whole).Wait();
    group.AllGather(whole, part).Wait();
    group.ReduceScatter(part, whole).Wait();
    if (!all_to_all) continue;
    const std::vector<int64_t> one_each(group.size(), 1);
    const at::Tensor received = at::empty_like(whole);
    group.AllToAll(received, whole, one_each, one_each).Wait();
  }
  // Wait for this group's collectives before using the next group. NCCL can deadlock if one
  // communicator sets up connections while another communicator's kernel is waiting for a peer.
  at::accelerator::synchronizeDevice(device.index());
}

// Makes NCCL allocate its buffers now, and returns their size in bytes per rank. Otherwise NCCL
// would allocate them during the first training step, when tensors may already fill the GPU.
double WarmUpNccl(const Mesh& mesh) {
  const auto free_bytes = [&] {
    mesh.job.Barrier();
    const int64_t bytes = FreeBytes(mesh.device);
    mesh.job.Barrier();
    return static_cast<double>(bytes);
  };
  const double before = free_bytes();
  // An all-to-all allocates buffers for every peer, so we run it only on the groups that will use
  // all-to-all in training.
  for (const auto* group : {&mesh.job, &mesh.context, &mesh.tensor, &mesh.weights,
                            &mesh.split_weights, &mesh.replicas}) {
    UseCollectives(*group, mesh.device, group == &mesh.context || group == &mesh.tensor);
  }
  ReleaseCachedMemory(mesh.device);
  return std::max(0.0, before - free_bytes()) / mesh.ranks_on_device;
}

}  // namespace

void Mesh::Join(const RendezvousOptions& options, std::vector<int> rank_nodes) {
  device = options.device;
  nodes = std::move(rank_nodes);
  nodes.resize(options.ranks);
  rendezvous = std::make_shared<Rendezvous>(options);
  job = rendezvous->all();
  if (device.is_cpu() || job.size() == 1) return;
  const at::Tensor own = GpuUuid(device);
  const at::Tensor all = at::empty({job.size(), own.numel()}, own.options());
  job.AllGather(all, own).Wait();
  ranks_on_device = (all == own).all(1).sum().item<int>();
  // Create the CUDA context now, so that WarmUpNccl does not count the context's memory as NCCL's.
  FreeBytes(device);
}

void Mesh::Divide(const MeshShape& shape) {
  if (job.size() == 1) return;
  const int rank = job.rank();
  const auto connect = [&](int size, int color) {
    return size > 1 ? rendezvous->Split(color) : attention::ProcessGroup();
  };
  const int split = shape.tensor_parallel;
  const int shards = shape.weight_shards;
  context = connect(shape.context_ranks(), rank / shape.context_ranks());
  tensor = connect(split, rank / split);
  weights = connect(shards, rank / shards);
  split_weights =
      split == 1 ? weights : connect(shards / split, rank / shards * split + rank % split);
  replicas = connect(shape.replicas(), rank % shards);
  if (device.is_cpu()) return;
  nccl_bytes = WarmUpNccl(*this);
  LogInfo("NCCL is connected", {{"gpu_mib", static_cast<int64_t>(*nccl_bytes) >> 20}});
}

std::vector<int> Mesh::ContextNodes() const {
  const auto first = nodes.begin() + (job.rank() - context.rank());
  return {first, first + context.size()};
}

int Mesh::RanksPerNode() const {
  int ranks = job.size();
  for (int rank = 1; rank < job.size(); ++rank) {
    if (nodes[rank] != nodes[rank - 1]) ranks = std::gcd(ranks, rank);
  }
  return ranks;
}

}  // namespace dsv::trainer
