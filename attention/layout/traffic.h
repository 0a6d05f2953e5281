// Adds up the data that one exchange between ranks moves, and finds the load on the busiest link.
//
// A row is one token's vector in one head. A row travels from the rank that holds the token outside
// attention (the owner) to the rank that computes with the row. The trip is one hop (transfer), or
// two if a relay rank on the receiving node forwards the row (see NodeMap::relays). Amounts of
// traffic are in units of one head's rows for all tokens.

#pragma once

#include <cstdint>
#include <vector>

#include "attention/layout/layout.h"
#include "attention/layout/node_map.h"

namespace dsv::layout {

// Records which rank and node owns each of a sequence's tokens.
struct Shards {
  // A shard is the range of tokens that one rank owns. Its bounds are multiples of `unit` tokens.
  Shards(NodeMap node_map, int64_t token_count, int64_t unit);

  NodeMap nodes;
  int64_t tokens;
  std::vector<int64_t> begin;  // Each rank's first token, followed by the number of tokens.
  // Consecutive ranks on one node form a run. `run_begin` lists each run's first token and ends
  // with `tokens`. `run_node` lists each run's node.
  std::vector<int64_t> run_begin;
  std::vector<int> run_node;
  std::vector<double> node_share;  // The fraction of the tokens that each node owns.
  // For each rank, the fraction of the tokens that the rank either owns or forwards as a relay.
  std::vector<double> supply;
};

struct HopLoad {
  double busiest = 0;  // The largest amount that any rank's link carries in one direction.
  double total = 0;
};

// Counts the traffic of one hop, separately for each round (one exchange and one kernel call).
class HopTraffic {
 public:
  enum class Kind {
    kToTasks,  // The last hop, which ends at the rank that computes with the rows.
    kAcross,   // The hop between nodes. A node's ranks are assumed to carry equal amounts.
  };

  // `shards` must outlive this object.
  HopTraffic(const Shards& shards, Kind kind, int rounds);

  // Records that `receiver` fetches the rows of the tokens in `range`. The amount is multiplied by
  // `weight`. `receiver` is a rank for kToTasks, and a node for kAcross.
  void AddFetch(int round, int receiver, TokenRange range, double weight = 1);

  HopLoad Load(int round) const;

 private:
  // The traffic of one rank or node. `even` is the amount fetched evenly from all owners, which is
  // counted separately to avoid a loop over every pair of ranks. `in` and `out` are the remaining
  // amounts received and sent.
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
