// Predicts what one block's self-attention costs under a layout, forward and backward together.
//
// The model follows the executor (attention/execution/executor.h), with the same rounds, hops and
// order of transfers. So it assumes only as much overlap of transfers and compute as the executor
// really achieves. rounds.h explains rounds, and traffic.h explains hops. A row is one token's
// vector in one head of Q, K, V or O. Only the pairs of a query and a key that the mask leaves
// visible take time, and only visible keys travel. docs/scaling.md has the formulas.

#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "attention/layout/costs.h"
#include "attention/layout/layout.h"
#include "attention/layout/links.h"
#include "attention/layout/shape.h"
#include "attention/layout/traffic.h"
#include "kernels/runs.h"

namespace dsv::layout {

// Sparse attention approximates the keys that were not selected by the "tail": one mean key and
// value for each run of kKeyRun keys. This is the tail's size as a share of all keys.
inline constexpr double kTailShare = 1.0 / kernels::kKeyRun;

// This says how much work one head will have in the next step.
struct HeadLoad {
  double density = 1;  // The share of its visible keys that a query attends to.
  bool dense = false;
  // These are the shares of all keys that are selected by any query in a half, a quarter, an eighth
  // and so on of the clip. The list is empty if they were not measured.
  std::vector<double> key_unions;
  // The head's density in each band (range) of noise levels, or 1 where it runs dense. It may be
  // empty.
  std::vector<double> band_densities;
};

using BlockLoad = std::vector<HeadLoad>;

inline BlockLoad DenseBlock(int64_t heads) { return BlockLoad(heads, {.dense = true}); }

// The part of a rank's memory that depends on the layout, for one head.
struct AttentionFootprint {
  // The bytes for each query that the rank computes.
  double bytes_per_query = 0;
  // The bytes for each key that those queries may see, even if the rank fetches only the selected
  // ones.
  double bytes_per_key = 0;
};

// The footprint when ranks exchange rows: Q, O and dO for a query, and K and V for a key, each in a
// send buffer and a receive buffer.
constexpr AttentionFootprint ExchangeFootprint(double row_bytes) {
  return {.bytes_per_query = 6 * row_bytes, .bytes_per_key = 4 * row_bytes};
}

// Attention's sizes, with what they cost in time and memory.
struct Workload {
  AttentionShape shape;
  Costs costs;
  AttentionFootprint footprint;
  // The share of the clips in each band of noise levels. It is empty if each head has one density
  // at all noise levels.
  std::vector<double> band_shares;
};

struct Rank {
  // Ranks with equal numbers share a node.
  int node = 0;
  // The rank's compute takes this many times as long as Costs predicts.
  double slowdown = 1;
};

// The ranks of one context-parallel group, and the links between them.
struct Topology {
  std::vector<Rank> ranks;
  Links links;
  // The memory that each rank has for its AttentionFootprint.
  double attention_memory_bytes = std::numeric_limits<double>::infinity();
};

struct BlockCost {
  // Each rank's compute time.
  std::vector<double> rank_seconds;
  // Each rank's AttentionFootprint, summed over its work items.
  std::vector<double> rank_memory_bytes;
  // The slowest rank's compute time.
  double compute_seconds = 0;
  // The exposed communication time: the part of the transfers' time that no compute hides.
  double communication_seconds = 0;
  // The time of all transfers, hidden or not.
  double link_seconds = 0;
  // The bytes that all ranks send to others, and the part of those that crosses between nodes.
  double bytes_sent = 0;
  double bytes_between_nodes = 0;
  // The largest number of bytes of fetched rows that any rank keeps for the backward pass. It is 0
  // if that pass must fetch them again.
  double kept_row_bytes = 0;
  // The largest amount by which any rank exceeds its memory limit. It is 0 if the layout fits.
  double excess_bytes = 0;

  double seconds() const { return compute_seconds + communication_seconds; }
  double mean_compute_seconds() const;
  double imbalance() const { return compute_seconds / mean_compute_seconds(); }
};

// Returns the share of all keys that `query_share` of a head's queries select between them,
// interpolated from HeadLoad::key_unions. It is 1 for a head that is dense or was not measured.
double KeyUnion(const HeadLoad& head, double query_share, int64_t groups);

// A CostModel never changes after it is made. Sizes, speeds and slowdowns must be positive, and
// layouts must be valid.
class CostModel {
 public:
  CostModel(Workload workload, Topology topology);

  const Workload& workload() const { return workload_; }
  const AttentionShape& shape() const { return workload_.shape; }
  int ranks() const { return static_cast<int>(topology_.ranks.size()); }
  const QueryGroups& groups() const { return groups_; }
  const NodeMap& nodes() const { return shards_.nodes; }
  double slowdown(int rank) const { return topology_.ranks[rank].slowdown; }

  // Returns the compute time of a range of the head's query groups, on a rank that is not slow.
  // Every part of a sparse head must read through all the keys that it sees, however few queries it
  // has, so the parts add up to more than the whole head.
  double RangeSeconds(const HeadLoad& head, GroupRange range) const;
  double HeadSeconds(const HeadLoad& head) const { return RangeSeconds(head, groups_.all()); }

  // Returns the least time that `rank` needs to fetch all of one head's keys and values and to
  // return their gradients. If rows are relayed (see NodeMap), this covers only the hop inside the
  // node. Queries and outputs cost the same.
  double FetchSeconds(int rank) const;
  // Returns the same time for the hop that brings the rows to `node` from other nodes. It is 0 if
  // rows are not relayed.
  double CrossingSeconds(int node) const;

  // With selective fetch, a rank fetches only the keys that its queries select. This returns the
  // bytes that it moves for `query_share` of a head, as a share of those for all visible keys. Only
  // keys outside the queries' own range count. At 1 or more, selective fetch does not pay.
  double SelectiveTraffic(const HeadLoad& head, double query_share) const;

  // Returns whether the executor fetches only the selected keys for `item`. It fetches all visible
  // keys, whatever the item asks for, if the head is dense or the item has queries of global
  // tokens, such as text.
  bool IsSelective(const HeadLoad& head, const WorkItem& item) const;

  // Turns on selective fetch for each item where that sends fewer bytes (between nodes, if rows are
  // relayed). Returns false if there is no such item.
  bool FetchSelectively(const BlockLoad& block, BlockLayout& items) const;

  BlockCost Price(const BlockLoad& block, const BlockLayout& items) const;

 private:
  struct Part;
  struct Hops;

  std::vector<Part> PartsOf(const BlockLoad& block, const BlockLayout& items) const;
  double SpeedToTasks() const;
  void DrawKeys(const BlockLoad& block, std::span<const Part> parts, bool across, Hops& hops) const;
  void DrawQueriesAcross(std::span<const Part> parts, Hops& hops) const;
  Hops DrawRows(const BlockLoad& block, std::span<const Part> parts) const;
  void PriceTransfers(std::span<const Part> parts, const Hops& hops, BlockCost& cost) const;

  Workload workload_;
  Topology topology_;
  QueryGroups groups_;
  Shards shards_;
  double head_bytes_;  // The size of one head of Q, K, V or O, over all tokens.
  // The share of a sparse head's overhead that a part of it pays in proportion to its queries.
  double divisible_overhead_ = 0;
};

}  // namespace dsv::layout
