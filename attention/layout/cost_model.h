// Predicts the time and memory of one transformer block's self-attention, forward and backward
// together, under a layout: an assignment of heads and queries to ranks (see layout.h).
//
// The model simulates the executor (attention/execution/executor.h), so it assumes only the overlap
// of transfers and compute that the executor achieves. docs/predictions.md has the formulas.
//
// A row is one token's vector in one head of Q, K, V or O. With selective fetch, a rank receives
// only the key and value rows that its queries select. A key is visible to a query if the attention
// mask allows that pair; hidden pairs cost nothing.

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

// Sparse attention approximates unselected keys by the "tail": one mean key and one mean value for
// every kKeyRun keys. kTailShare is the number of mean keys divided by the number of keys.
inline constexpr double kTailShare = 1.0 / kernels::kKeyRun;

// Describes how sparse one attention head will be in the next training step.
struct HeadLoad {
  double density = 1;  // The fraction of its visible keys that a query attends to.
  bool dense = false;
  // Split the queries into 2^(i + 1) equal ranges. Element i is the mean, over those ranges, of the
  // fraction of all keys that a range's queries select. The list is empty if nothing was measured.
  std::vector<double> key_unions;
  // The density (1 for dense) in each band, or range, of diffusion noise levels, or an empty list.
  std::vector<double> band_densities;
};

using BlockLoad = std::vector<HeadLoad>;

inline BlockLoad DenseBlock(int64_t heads) { return BlockLoad(heads, {.dense = true}); }

// The part of a rank's memory use that depends on the layout, in bytes for one head.
struct AttentionFootprint {
  // The bytes for each query that the rank computes.
  double bytes_per_query = 0;
  // The bytes for each key that is visible to the rank's queries, even with selective fetch.
  double bytes_per_key = 0;
};

// Returns the footprint of the send and receive buffers, each of which holds three rows for a query
// (Q, O and O's gradient) and two for a key (K and V).
constexpr AttentionFootprint ExchangeFootprint(double row_bytes) {
  return {.bytes_per_query = 6 * row_bytes, .bytes_per_key = 4 * row_bytes};
}

struct Workload {
  AttentionShape shape;
  Costs costs;
  AttentionFootprint footprint;
  // The fraction of the training clips in each band (range) of diffusion noise levels. The list is
  // empty if densities do not depend on the noise level.
  std::vector<double> band_shares;
};

struct Rank {
  // Ranks that have the same value here are on the same machine.
  int node = 0;
  // The rank's compute takes this many times as long as Costs predicts.
  double slowdown = 1;
};

// The ranks of one context-parallel group, and the links between them.
struct Topology {
  std::vector<Rank> ranks;
  Links links;
  // The limit on each rank's attention memory (BlockCost::rank_memory_bytes).
  double attention_memory_bytes = std::numeric_limits<double>::infinity();
};

struct BlockCost {
  std::vector<double> rank_seconds;
  // Each rank's memory for attention: the AttentionFootprint of all its queries and keys.
  std::vector<double> rank_memory_bytes;
  // The slowest rank's compute time.
  double compute_seconds = 0;
  // The time that transfers add to the block because they do not overlap compute.
  double communication_seconds = 0;
  // The total time of all transfers, whether or not they overlap compute.
  double link_seconds = 0;
  // The bytes that all ranks send to other ranks, and how many of those bytes go between nodes.
  double bytes_sent = 0;
  double bytes_between_nodes = 0;
  // The bytes of rows kept for the backward pass, on the rank that keeps the most. The value is 0
  // if that size exceeds AttentionShape::kept_row_bytes; the backward pass then refetches the rows.
  double kept_row_bytes = 0;
  // The most bytes by which any rank exceeds its memory limit, or 0 if the layout fits.
  double excess_bytes = 0;

  double seconds() const { return compute_seconds + communication_seconds; }
  double mean_compute_seconds() const;
  double imbalance() const { return compute_seconds / mean_compute_seconds(); }
};

// Returns the fraction of all keys that at least one query in a range selects, or 1 for a dense or
// unmeasured head. The range has the fraction `query_share` of the head's queries. `groups` is the
// head's number of query groups (see query_groups.h).
double KeyUnion(const HeadLoad& head, double query_share, int64_t groups);

// A CostModel is immutable. Sizes, speeds and slowdowns must be positive, and layouts must pass
// ValidationError (see layout.h).
class CostModel {
 public:
  CostModel(Workload workload, Topology topology);

  const Workload& workload() const { return workload_; }
  const AttentionShape& shape() const { return workload_.shape; }
  int ranks() const { return static_cast<int>(topology_.ranks.size()); }
  const QueryGroups& groups() const { return groups_; }
  const NodeMap& nodes() const { return shards_.nodes; }
  double slowdown(int rank) const { return topology_.ranks[rank].slowdown; }

  // Returns the compute time of a range of the head's queries, on a rank whose slowdown is 1.
  // Splitting a sparse head adds to the total time, because even a small range of queries reads
  // every key that is visible to the range.
  double RangeSeconds(const HeadLoad& head, GroupRange range) const;
  double HeadSeconds(const HeadLoad& head) const { return RangeSeconds(head, groups_.all()); }

  // Returns the least time that `rank` needs to fetch one head's K and V and send back their
  // gradients. Transferring the head's Q, O and their gradients takes equally long. If one rank of
  // the node relays rows from other nodes (NodeMap::relays), only the hop inside the node counts.
  double FetchSeconds(int rank) const;
  // Like FetchSeconds, but for the transfer from other nodes to the relay ranks of `node`. Returns
  // 0 if rows do not go through relay ranks.
  double CrossingSeconds(int node) const;

  // Returns the bytes of key and value traffic with selective fetch divided by the bytes without,
  // for a range with the fraction `query_share` of a head's queries. Both counts exclude the keys
  // of the range's tokens. A result of 1 or more means that selective fetch saves nothing.
  double SelectiveTraffic(const HeadLoad& head, double query_share) const;

  // Returns whether the executor will use selective fetch for `item`. The executor ignores
  // `item.selective` if the head is dense or the item has queries of global tokens, such as text.
  bool IsSelective(const HeadLoad& head, const WorkItem& item) const;

  // Turns on selective fetch for each item whose traffic would shrink, and returns whether there is
  // such an item. If rows go through relay ranks, only the traffic between nodes counts.
  bool FetchSelectively(const BlockLoad& block, BlockLayout& items) const;

  BlockCost Predict(const BlockLoad& block, const BlockLayout& items) const;

 private:
  struct Part;
  struct Hops;

  std::vector<Part> PartsOf(const BlockLoad& block, const BlockLayout& items) const;
  double SpeedToTasks() const;
  void AddKeyTraffic(const BlockLoad& block, std::span<const Part> parts, bool across,
                     Hops& hops) const;
  void AddQueryTrafficAcross(std::span<const Part> parts, Hops& hops) const;
  Hops CountTraffic(const BlockLoad& block, std::span<const Part> parts) const;
  void PredictTransfers(std::span<const Part> parts, const Hops& hops, BlockCost& cost) const;

  Workload workload_;
  Topology topology_;
  QueryGroups groups_;
  Shards shards_;
  double head_bytes_;  // The size of one head of Q, K, V or O, over all tokens.
  // A sparse head's overhead is the time that does not depend on density. When the head is split
  // over ranks, the ranks share this fraction of the overhead, and each rank repeats the remainder.
  double divisible_overhead_ = 0;
};

}  // namespace dsv::layout
