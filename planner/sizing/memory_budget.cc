#include "planner/sizing/memory_budget.h"

#include <algorithm>

namespace dsv::planner {
namespace {

// The GPU memory that we assume for one NCCL communicator's ring and tree buffers.
constexpr double kCommunicatorBytes = 1 << 29;
// For an all-to-all, NCCL allocates buffers for each other GPU on the node: 3.3 GB in all with
// eight H100s (NVIDIA/nccl issue 1685). We ignore the one buffer set that remote GPUs share.
constexpr int kMostLocalPeers = 7;
constexpr double kPeerBytes = 3.3e9 / kMostLocalPeers;

}  // namespace

double NcclBytes(const JobSize& job) {
  if (job.on_cpu()) return 0;
  const MeshShape mesh = job.mesh();
  const int split = mesh.tensor_parallel;
  double bytes = 0;
  // Mesh::Divide creates process groups of these sizes, and each group has one NCCL communicator.
  for (const int ranks : {mesh.ranks, mesh.context_ranks(), split, mesh.weight_shards,
                          split > 1 ? mesh.weight_shards / split : 1, mesh.replicas()}) {
    if (ranks > 1) bytes += kCommunicatorBytes;
  }
  for (const int ranks : {mesh.context_ranks(), split}) {
    bytes += kPeerBytes * std::clamp(ranks - 1, 0, kMostLocalPeers);
  }
  return bytes;
}

double UsableBytes(const JobSize& job, double memory_bytes) {
  const v1::TrainingSpec& spec = job.spec.training();
  if (!job.on_cpu() && spec.has_memory_limit_gib()) {
    memory_bytes = std::min(memory_bytes, spec.memory_limit_gib() * kGiB - kContextBytes);
  }
  return std::max(0.0, memory_bytes - NcclBytes(job));
}

}  // namespace dsv::planner
