// Predicts what one block's self-attention costs under a layout, forward and backward together.
//
// It follows the executor: the same rounds, the same hops and the same order of transfers. So it
// credits the overlap that the executor reaches, and no more. docs/scaling.md has the formulas.

#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "attention/layout/costs.h"
#include "attention/layout/layout.h"
#include "attention/layout/links.h"
#include "attention/layout/traffic.h"
#include "kernels/runs.h"

namespace dsv::layout {

// The tail has a mean key and value for every run of keys.
inline constexpr double kTailShare = 1.0 / kernels::kKeyRun;

// One head as the next step runs it.
struct HeadLoad {
  double density = 1;
  bool dense = false;
  // Element i is the share of all keys selected by any group among 1 / 2^(i + 1) of the queries.
  // Empty if not measured.
  std::vector<double> key_unions;
  // By band of noise, each of which has its own budgets; 1 where it runs dense. May be empty.
  std::vector<double> band_densities;
};

using BlockLoad = std::vector<HeadLoad>;

inline BlockLoad DenseBlock(int64_t heads) { return BlockLoad(heads, {.dense = true}); }

// The part of a rank's memory that depends on the layout, for one head.
struct AttentionFootprint {
  // For each query that the rank computes.
  double bytes_per_query = 0;
  // For each key of the clip, fetched or not.
  double bytes_per_key = 0;
};

// With several ranks: Q, O and dO, and K and V, each as sent and as received.
constexpr AttentionFootprint ExchangeFootprint(double row_bytes) {
  return {.bytes_per_query = 6 * row_bytes, .bytes_per_key = 4 * row_bytes};
}

// The attention that one context-parallel group runs at a time.
struct Workload {
  int64_t tokens = 0;
  int group_size = 0;
  int head_dim = 0;
  int element_bytes = 0;
  // Clips taken at once.
  int clips = 1;
  // Channels of every remote key that a rank needs to select before it fetches.
  int selection_channels = 0;
  // False if selecting takes the keys themselves.
  bool may_fetch_selectively = true;
  // Whether groups are by content, so that a part of a sparse head takes whole cells of queries.
  bool takes_cells = false;
  Costs costs;
  AttentionFootprint footprint;
  // What a rank may hold of a block's fetched rows until the backward pass.
  double kept_row_bytes = 0;
  // The share of the clips in each band of noise. Empty if heads have one density for all.
  std::vector<double> band_shares;
};

struct Rank {
  // Ranks with equal numbers share a node.
  int node = 0;
  // Its compute takes this many times the calibrated cost.
  double slowdown = 1;
};

// One context-parallel group.
struct Topology {
  std::vector<Rank> ranks;
  Links links;
  // What each rank has left for its AttentionFootprint.
  double attention_memory_bytes = std::numeric_limits<double>::infinity();
};

struct BlockCost {
  // Compute, by rank.
  std::vector<double> rank_seconds;
  // The AttentionFootprint, by rank.
  std::vector<double> rank_memory_bytes;
  // The slowest rank's.
  double compute_seconds = 0;
  // What the links add to that: the part of their time that no compute hides.
  double communication_seconds = 0;
  // All their time.
  double link_seconds = 0;
  // Between ranks, over all of them, and the part of that which goes between nodes.
  double bytes_sent = 0;
  double bytes_between_nodes = 0;
  // What the fullest rank holds for the backward pass; 0 if that pass must fetch its rows again.
  double kept_row_bytes = 0;
  // How far the fullest rank is over its memory; 0 if the layout fits.
  double excess_bytes = 0;

  double seconds() const { return compute_seconds + communication_seconds; }
  double mean_compute_seconds() const;
  double imbalance() const { return compute_seconds / mean_compute_seconds(); }
};

// The share of all keys that `query_share` of a head's queries select between them, interpolated
// from the head's measured unions. 1 for a head that is dense or was not measured.
double KeyUnion(const HeadLoad& head, double query_share, int64_t groups);

// The compute of a part of a split head. Unlike whole heads, parts run one at a time, so the parts
// of a head can add up to more than it costs whole.
struct PartCost {
  double fixed_seconds = 0;   // The passes over all the keys, however few the queries.
  double scaled_seconds = 0;  // To be multiplied by the share of the queries.
};

// Immutable. Sizes, speeds and slowdowns must be positive, and layouts valid.
class CostModel {
 public:
  CostModel(Workload workload, Topology topology);

  const Workload& workload() const { return workload_; }
  int ranks() const { return static_cast<int>(topology_.ranks.size()); }
  int64_t groups() const { return shards_.groups; }
  // A part of a sparse head holds whole cells of this many groups.
  int64_t cell_groups() const;
  const NodeMap& nodes() const { return shards_.nodes; }
  double slowdown(int rank) const { return topology_.ranks[rank].slowdown; }

  // A whole head's compute on a rank that is not slowed.
  double HeadSeconds(const HeadLoad& head) const;
  PartCost PartOf(const HeadLoad& head) const;
  // One or the other, for a share of the head's queries.
  double ShareSeconds(const HeadLoad& head, double share) const;

  // The least that `rank` spends to fetch all of one head's keys and values and return their
  // gradients, from its relays if it has any. Queries and outputs cost the same.
  double FetchSeconds(int rank) const;
  // The same for bringing them to the relays of `node`; 0 without relays.
  double CrossingSeconds(int node) const;

  // Selective fetch's traffic with the shards outside the queries' own range, over that of fetching
  // every row. 1 or more where it does not pay.
  double SelectiveTraffic(const HeadLoad& head, double query_share) const;

  // Makes those items selective for which that sends less, between nodes if there are relays.
  // False if there is none.
  bool FetchSelectively(const BlockLoad& block, BlockLayout& items) const;

  // The share of the clip's groups that the fractions [begin, end) come to.
  double QueryShare(double begin, double end) const;

  // Items of one head that share a rank are priced as if each fetched its own keys.
  BlockCost Price(const BlockLoad& block, const BlockLayout& items) const;

 private:
  struct Part;
  struct Hops;

  std::vector<Part> PartsOf(const BlockLoad& block, const BlockLayout& items) const;
  double SpeedToTasks() const;
  void AddCrossings(const BlockLoad& block, const std::vector<Part>& parts, Hops& hops) const;
  void PriceCommunication(const BlockLoad& block, const std::vector<Part>& parts,
                          BlockCost& cost) const;

  Workload workload_;
  Topology topology_;
  Shards shards_;
  double head_bytes_;  // One tensor's rows of one head.
};

}  // namespace dsv::layout
