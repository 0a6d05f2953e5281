// Adds up the rows that one exchange moves, and finds the load on the busiest link. The hops are
// those of attention/exchange/route_plan.h.
//
// An amount of 1 is one head of one tensor, over all of the clip's tokens.

#pragma once

#include <cstdint>
#include <vector>

#include "attention/layout/layout.h"
#include "attention/layout/node_map.h"

namespace dsv::layout {

// Records which rank and node owns each of a clip's query groups.
struct Shards {
  Shards(NodeMap node_map, int64_t group_count);

  NodeMap nodes;
  int64_t groups;
  std::vector<int64_t> begin;  // Each rank's first group, followed by the number of groups.
  // The same for each run of consecutive ranks on one node, and each run's node.
  std::vector<int64_t> run_begin;
  std::vector<int> run_node;
  std::vector<double> node_share;  // The share of the tokens that each node owns.
  // The share of the tokens that each rank supplies in the last hop: its own, and those that it
  // relays.
  std::vector<double> supply;
};

struct HopLoad {
  double busiest = 0;  // The most through one rank's link, in its busier direction.
  double total = 0;
};

// The traffic of one hop, in each round. To "draw" rows is to fetch them, either evenly from all
// ranks or from a range of groups. Even draws are summed first, so that no loop visits every pair
// of ranks.
class HopTraffic {
 public:
  enum class Kind {
    kToTasks,  // The last hop, in which ranks draw rows to compute with.
    kAcross,   // The hop between nodes. A node's ranks share its load equally.
  };

  // `shards` must outlive this.
  HopTraffic(const Shards& shards, Kind kind, int rounds);

  void DrawEvenly(int round, int drawer, double amount) { At(round, drawer).even += amount; }
  // Draws `weight` times the rows of `range`.
  void Draw(int round, int drawer, GroupRange range, double weight = 1);

  HopLoad Load(int round) const;

 private:
  // What one rank or node draws evenly, and what it receives and sends for draws of ranges.
  struct End {
    double even = 0;
    double in = 0;
    double out = 0;
  };

  End& At(int round, int end) { return ends_[round * count_ + end]; }

  const Shards& shards_;
  bool across_;
  int count_;  // The number of ranks, or of nodes for the hop between nodes.
  std::vector<End> ends_;
};

}  // namespace dsv::layout
