// Adds up the rows that one exchange moves, hop by hop as attention/exchange/route_plan.h has them,
// and finds how long the busiest link takes.
//
// Amounts are in heads: 1 is one tensor's rows for every token of one head.

#pragma once

#include <cstdint>
#include <vector>

#include "attention/layout/layout.h"
#include "attention/layout/node_map.h"

namespace dsv::layout {

// Where a clip's tokens lie. Immutable.
struct Shards {
  Shards(NodeMap node_map, int64_t group_count);

  NodeMap nodes;
  int64_t groups;
  std::vector<int64_t> begin;  // By rank, and then the end; in groups.
  // The same for the runs of consecutive ranks on one node, and each one's node.
  std::vector<int64_t> run_begin;
  std::vector<int> run_node;
  std::vector<double> node_share;  // Of the tokens, by node.
  // By rank: the share of the tokens that it gives to tasks, its own and those that it relays.
  std::vector<double> supply;
};

struct HopLoad {
  double busiest = 0;  // Through one rank's link, in the busier direction.
  double total = 0;
};

// One hop in each of some rounds. A draw is even, from all shards alike, or from a range of groups.
// Even ones are summed first, so that nothing visits every pair of ranks.
class HopTraffic {
 public:
  enum class Kind {
    kToTasks,  // Draws are by ranks.
    kAcross,   // Draws are by nodes, whose ranks share the load equally.
  };

  // `shards` must outlive this.
  HopTraffic(const Shards& shards, Kind kind, int rounds);

  void DrawEvenly(int round, int drawer, double amount) { At(round, drawer).even += amount; }
  // `weight` times the rows of `range`.
  void Draw(int round, int drawer, GroupRange range, double weight = 1);

  HopLoad Load(int round) const;

 private:
  struct End {
    double even = 0;
    double in = 0;
    double out = 0;
  };

  End& At(int round, int end) { return ends_[round * count_ + end]; }

  const Shards& shards_;
  bool across_;
  int count_;  // Of ranks or nodes.
  std::vector<End> ends_;
};

}  // namespace dsv::layout
