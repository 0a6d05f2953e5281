// Records which ranks of a context-parallel group are on the same node (machine).

#pragma once

#include <span>
#include <vector>

namespace dsv::layout {

class NodeMap {
 public:
  // `labels[r]` identifies rank r's node. Nodes are renumbered from 0 in order of first appearance.
  explicit NodeMap(std::span<const int> labels);

  int ranks() const { return static_cast<int>(node_of_.size()); }
  int nodes() const { return static_cast<int>(members_.size()); }
  int NodeOf(int rank) const { return node_of_[rank]; }
  // Returns the node's ranks, in ascending order.
  const std::vector<int>& Members(int node) const { return members_[node]; }

  // Returns whether data between nodes goes through relay ranks. The data is then sent once to one
  // rank (the relay) of the receiving node, which forwards it to the node's other ranks. Relays are
  // used if there are several nodes and at least one of them has several ranks.
  bool relays() const { return nodes() > 1 && nodes() < ranks(); }
  // Returns the rank on `node` that receives and forwards the data of rank `source`. If all nodes
  // have equally many ranks, the relay has the same local rank as `source`. Every network card then
  // carries an equal load, and talks only to the cards with the same index (the same rail).
  int Relay(int source, int node) const;

 private:
  std::vector<int> node_of_;
  std::vector<int> place_;  // Each rank's index when the ranks are listed node by node.
  std::vector<std::vector<int>> members_;
};

}  // namespace dsv::layout
