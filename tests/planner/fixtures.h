#pragma once

#include <vector>

#include "planner/cost_model.h"

namespace dsv::planner {

// Every head sparse, at these densities.
inline v1::BlockSparsity SparseBlock(const std::vector<double>& densities) {
  v1::BlockSparsity block;
  for (const double density : densities) block.add_heads()->set_density(density);
  return block;
}

inline Topology Nodes(int ranks, int ranks_per_node, const Links& links) {
  Topology topology = {.links = links};
  for (int rank = 0; rank < ranks; ++rank)
    topology.ranks.push_back({.node = rank / ranks_per_node});
  return topology;
}

}  // namespace dsv::planner
