// The device mesh: the process groups that this rank (training process) belongs to, one for each
// kind of parallelism. Each group has a separate communicator, so that one group's transfers never
// queue behind another group's. FSDP stands for fully sharded data parallelism.

#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <vector>

#include "attention/exchange/process_group.h"
#include "common/job/mesh_shape.h"
#include "worker/engine/rendezvous.h"

namespace dsv::trainer {

// A default Mesh describes a job of one rank. For more ranks, call Join and then Divide.
struct Mesh {
  // Creates `job`, the group of all ranks. `rank_nodes` says which node (machine) each rank is on,
  // and may be empty if there is only one node.
  void Join(const RendezvousOptions& options, std::vector<int> rank_nodes);
  // Creates every process group except `job`, and makes NCCL allocate all the GPU memory that the
  // groups will need. Every rank must call Divide with the same `shape`.
  void Divide(const MeshShape& shape);

  // Whether FSDP shards one copy of the weights across different `context` groups. Such groups
  // gather weights from each other, so they must run forward and backward passes in lockstep.
  bool GroupsShareWeights() const { return context.size() % weights.size() != 0; }
  // Returns the node of each rank of `context`.
  std::vector<int> ContextNodes() const;
  // Returns the ranks per node, or the greatest common divisor of those counts if nodes differ.
  int RanksPerNode() const;

  at::Device device = at::kCPU;
  std::vector<int> nodes = {0};  // Each rank's node.
  int ranks_on_device = 1;       // The number of the job's ranks that share this GPU.
  // The GPU memory that NCCL took for this rank. Divide measures it.
  std::optional<double> nccl_bytes;

  attention::ProcessGroup job;
  // Context parallelism: the ranks that process the same clips, each holding part of the tokens.
  attention::ProcessGroup context;
  // Tensor parallelism: the ranks of `context` that each hold a different part of the transformer
  // blocks' weight matrices.
  attention::ProcessGroup tensor;
  // FSDP: the ranks that shard one copy of the weights between them.
  attention::ProcessGroup weights;
  // The ranks of `weights` that hold the same tensor-parallel part of each matrix as this rank.
  // FSDP shards tensor-parallel matrices over this group instead of over `weights`.
  attention::ProcessGroup split_weights;
  // The ranks that hold the same FSDP shard as this rank, and all-reduce that shard's gradient.
  attention::ProcessGroup replicas;

  std::shared_ptr<Rendezvous> rendezvous;
};

}  // namespace dsv::trainer
