// Which ranks of a context-parallel group share a node, and so its fast links.

#pragma once

#include <span>
#include <vector>

namespace dsv::layout {

class NodeMap {
 public:
  // Ranks with equal labels share a node. Nodes are numbered in the order in which they appear.
  explicit NodeMap(std::span<const int> labels);

  int ranks() const { return static_cast<int>(node_of_.size()); }
  int nodes() const { return static_cast<int>(members_.size()); }
  int NodeOf(int rank) const { return node_of_[rank]; }
  // Ascending.
  const std::vector<int>& Members(int node) const { return members_[node]; }

  // Whether rows take two hops: across to a relay in the node that needs them, and on inside it.
  bool relays() const { return nodes() > 1 && nodes() < ranks(); }
  // The rank that gives `source`'s rows to the ranks of `node`. Between nodes of one size it is
  // the rank at the same place, so that every link carries an equal share, along its own rail.
  int Relay(int source, int node) const;

 private:
  std::vector<int> node_of_;
  std::vector<int> place_;  // Among all ranks, taken node by node.
  std::vector<std::vector<int>> members_;
};

}  // namespace dsv::layout
