// The groups of ranks that this rank belongs to, each with a communicator of its own, so that one
// group's transfers never queue behind another's.

#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <vector>

#include "attention/exchange/process_group.h"
#include "common/job/mesh_shape.h"
#include "worker/engine/rendezvous.h"

namespace dsv::trainer {

// A default Mesh is a job of one rank.
struct Mesh {
  // Connects `job`. `rank_nodes` is as `nodes`, or empty if there is one node.
  void Join(const RendezvousOptions& options, std::vector<int> rank_nodes);
  // Connects the other groups, and makes NCCL allocate all the GPU memory that they will need.
  // Every rank calls it with the same shape.
  void Divide(const MeshShape& shape);

  // Whether data-parallel groups gather weights from each other, and so run their passes together.
  bool GroupsShareWeights() const { return context.size() % weights.size() != 0; }
  // The node of each rank of `context`.
  std::vector<int> ContextNodes() const;
  // The largest size of group, of consecutive ranks, that never spans two nodes.
  int RanksPerNode() const;

  at::Device device = at::kCPU;
  std::vector<int> nodes = {0};  // Each rank's node.
  int ranks_on_device = 1;       // More than one if the job's ranks share this GPU.
  // The GPU memory that NCCL took for this rank. Divide measures it.
  std::optional<double> nccl_bytes;

  attention::ProcessGroup job;
  // Context parallelism: the ranks that split the tokens of this rank's clips.
  attention::ProcessGroup context;
  // Tensor parallelism: the ranks of `context` that split the blocks' matrices with this rank.
  attention::ProcessGroup tensor;
  // FSDP: the ranks that shard one copy of the weights between them.
  attention::ProcessGroup weights;
  // The ranks of `weights` that use the same part of a split matrix as this rank.
  attention::ProcessGroup split_weights;
  // The ranks that hold the same shard as this rank, and all-reduce its gradient.
  attention::ProcessGroup replicas;

  std::shared_ptr<Rendezvous> rendezvous;
};

}  // namespace dsv::trainer
