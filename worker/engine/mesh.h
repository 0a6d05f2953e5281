// The groups of ranks that this rank belongs to, each with a communicator of its own, so that one
// group's transfers never queue behind another's.

#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <vector>

#include "attention/exchange/process_group.h"
#include "common/job/mesh_shape.h"
#include "worker/engine/rendezvous.h"

namespace dsv::trainer {

// By default, a lone rank.
struct Mesh {
  // Connects `job`. `rank_nodes` is as `nodes`, or empty if there is one node.
  void Join(const RendezvousOptions& options, std::vector<int> rank_nodes);
  // Connects the other groups. Every rank calls it alike.
  void Divide(const MeshShape& shape);

  // Whether data-parallel groups gather weights from each other, and so run their passes together.
  bool GroupsShareWeights() const { return context.size() % weights.size() != 0; }
  // The node of each rank of `context`.
  std::vector<int> ContextNodes() const;
  // The most consecutive ranks that a group may have if no such group is to span two nodes.
  int RanksPerNode() const;

  at::Device device = at::kCPU;
  std::vector<int> nodes = {0};  // By rank of the job.

  attention::ProcessGroup job;
  // Those that share out this rank's clips' tokens.
  attention::ProcessGroup context;
  // Those of `context` that split the blocks' matrices with this rank.
  attention::ProcessGroup tensor;
  // Those that hold one copy of the weights between them.
  attention::ProcessGroup weights;
  // Those of `weights` that use the same part of a split matrix as this rank.
  attention::ProcessGroup split_weights;
  // Those that hold the same shard as this rank, and sum its gradient over their data.
  attention::ProcessGroup replicas;

  std::shared_ptr<Rendezvous> rendezvous;
};

}  // namespace dsv::trainer
