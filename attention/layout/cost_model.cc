#include "attention/layout/cost_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace dsv::layout {
namespace {

// Inputs out and results back, in each pass.
constexpr int kExchanges = 4;
// Selective fetch first exchanges the keys to score, the lists' sizes and the lists.
constexpr int kSelectiveExchanges = 3;
// Then the device waits while the host turns those lists into rows. An assumption.
constexpr double kSelectiveStallSecondsPerKey = 8e-9;
// A key's row moves K and V in each pass, then dK and dV. A query's moves Q and O in each pass,
// then dO and dQ.
constexpr int kTensorsPerRow = 6;

}  // namespace

double BlockCost::mean_compute_seconds() const {
  return std::accumulate(rank_seconds.begin(), rank_seconds.end(), 0.0) / rank_seconds.size();
}

double KeyUnion(const HeadLoad& head, double query_share, int64_t groups) {
  if (head.dense || head.key_unions.empty()) return 1;
  double upper_share = 1;
  double upper_union = 1;
  const auto between = [&](double lower_share, double lower_union) {
    return lower_union +
           (upper_union - lower_union) * (query_share - lower_share) / (upper_share - lower_share);
  };
  for (const double measured : head.key_unions) {
    if (query_share >= upper_share / 2) return between(upper_share / 2, measured);
    upper_share /= 2;
    upper_union = measured;
  }
  // A single group selects exactly the head's density.
  const double one_group = 1.0 / groups;
  return query_share <= one_group ? head.density : between(one_group, head.density);
}

CostModel::CostModel(Workload workload, Topology topology)
    : workload_(workload),
      topology_(std::move(topology)),
      groups_((workload_.tokens + workload_.group_size - 1) / workload_.group_size),
      head_traffic_bytes_(static_cast<double>(workload_.tokens) * workload_.clips *
                          workload_.head_dim * workload_.element_bytes * kTensorsPerRow),
      node_share_(ranks()) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const GroupRange shard = ShardGroups(rank, ranks(), groups_);
    shard_begin_.push_back(shard.begin);
    shard_share_.push_back(static_cast<double>(shard.size()) / groups_);
    node_share_[topology_.ranks[rank].node] += shard_share_.back();
  }
  shard_begin_.push_back(groups_);
}

double CostModel::HeadSeconds(const HeadLoad& head) const {
  return workload_.clips *
         workload_.costs.HeadSeconds(workload_.tokens,
                                     head.dense ? std::nullopt : std::optional(head.density));
}

PartCost CostModel::PartOf(const HeadLoad& head) const {
  if (head.dense) return {.scaled_seconds = HeadSeconds(head)};
  const Costs& costs = workload_.costs;
  const auto tokens = static_cast<double>(workload_.tokens);
  const double rows = tokens * workload_.clips;
  // The passes over the keys are among a whole head's costs that do not depend on density.
  const double already_counted =
      std::min(costs.sparse_seconds_per_key,
               tokens * costs.selection_seconds_per_pair + costs.sparse_seconds_per_query);
  return {.fixed_seconds = costs.sparse_seconds_per_key * rows,
          .scaled_seconds = HeadSeconds(head) - already_counted * rows};
}

double CostModel::ShareSeconds(const HeadLoad& head, double share) const {
  if (share >= 1) return HeadSeconds(head);
  const PartCost part = PartOf(head);
  return part.fixed_seconds + share * part.scaled_seconds;
}

double CostModel::FetchSeconds(int rank) const {
  const double in_node = node_share_[topology_.ranks[rank].node];
  return Seconds({.intra_node = in_node - shard_share_[rank], .inter_node = 1 - in_node});
}

double CostModel::SelectiveTraffic(const HeadLoad& head, double query_share) const {
  if (head.dense || !workload_.may_fetch_selectively) return 1;
  // Groups always keep their own tokens. The rest of the union is taken to be spread evenly.
  const double elsewhere = std::max(0.0, KeyUnion(head, query_share, groups_) - query_share);
  const double rows = query_share < 1 ? elsewhere / (1 - query_share) : 1;
  // Every rank that holds some of a cell sends its share of all the cell's means.
  const double holders =
      workload_.takes_cells
          ? std::clamp<double>(static_cast<double>(kernels::kCell) * ranks() / workload_.tokens, 1,
                               ranks())
          : 1;
  return rows + holders * kTailShare +
         static_cast<double>(workload_.selection_channels) / (kTensorsPerRow * workload_.head_dim);
}

double CostModel::QueryShare(double begin, double end) const {
  return static_cast<double>(GroupAt(end, groups_) - GroupAt(begin, groups_)) / groups_;
}

BlockCost CostModel::Price(const BlockLoad& block, const BlockLayout& items) const {
  const AttentionFootprint& footprint = workload_.footprint;
  const double rows = static_cast<double>(workload_.tokens) * workload_.clips;
  BlockCost cost;
  cost.rank_seconds.resize(ranks());
  cost.rank_memory_bytes.resize(ranks());
  for (const WorkItem& item : items) {
    const double share = QueryShare(item.begin, item.end);
    if (share == 0) continue;
    const HeadLoad& head = block[item.head];
    cost.rank_seconds[item.rank] += ShareSeconds(head, share) * slowdown(item.rank);
    cost.rank_memory_bytes[item.rank] +=
        rows * (HeldGroups(head, item).size() * footprint.bytes_per_query / groups_ +
                footprint.bytes_per_key);
  }
  cost.compute_seconds = std::ranges::max(cost.rank_seconds);
  cost.excess_bytes =
      std::max(0.0, std::ranges::max(cost.rank_memory_bytes) - topology_.attention_memory_bytes);
  if (ranks() > 1) PriceCommunication(block, items, cost);
  return cost;
}

GroupRange CostModel::HeldGroups(const HeadLoad& head, const WorkItem& item) const {
  const GroupRange computed = ItemGroups(item, groups_);
  if (head.dense || !workload_.takes_cells) return computed;
  const int64_t cell = std::max<int64_t>(1, kernels::kCell / workload_.group_size);
  return {computed.begin / cell * cell,
          std::min(groups_, kernels::CeilDiv(computed.end, cell) * cell)};
}

double CostModel::Seconds(const Traffic& traffic) const {
  return head_traffic_bytes_ * (traffic.intra_node / topology_.links.intra_node_bytes_per_second +
                                traffic.inter_node / topology_.links.inter_node_bytes_per_second);
}

// An item draws rows evenly from every shard (keys), and more from the shards under its own range
// (queries, and the keys that selection always keeps). The even part is summed by rank and node
// first, so that pricing never visits every pair of ranks.
void CostModel::PriceCommunication(const BlockLoad& block, const BlockLayout& items,
                                   BlockCost& cost) const {
  std::vector<Traffic> fetched(ranks());  // as the rank that computes
  std::vector<Traffic> served(ranks());   // as the rank that holds the tokens
  std::vector<double> rank_draw(ranks());
  bool selective = false;
  int holder = 0;
  const auto draw_from = [&](GroupRange range, int rank, double per_group) {
    while (shard_begin_[holder] > range.begin) --holder;
    const int node = topology_.ranks[rank].node;
    for (int64_t at = range.begin; at < range.end;) {
      while (shard_begin_[holder + 1] <= at) ++holder;
      const int64_t until = std::min(range.end, shard_begin_[holder + 1]);
      if (holder != rank) {
        const auto link =
            topology_.ranks[holder].node == node ? &Traffic::intra_node : &Traffic::inter_node;
        fetched[rank].*link += per_group * (until - at);
        served[holder].*link += per_group * (until - at);
      }
      at = until;
    }
  };
  for (const WorkItem& item : items) {
    const GroupRange computed = ItemGroups(item, groups_);
    if (computed.size() == 0) continue;
    const HeadLoad& head = block[item.head];
    const double share = static_cast<double>(computed.size()) / groups_;
    const double even = item.selective ? SelectiveTraffic(head, share) : 1;
    rank_draw[item.rank] += even;
    selective |= item.selective && !head.dense;
    draw_from(HeldGroups(head, item), item.rank, 1.0 / groups_);
    if (even < 1) draw_from(computed, item.rank, (1 - even) / groups_);
  }

  std::vector<double> node_draw(ranks());
  for (int rank = 0; rank < ranks(); ++rank) {
    node_draw[topology_.ranks[rank].node] += rank_draw[rank];
  }
  const double total_draw = std::accumulate(rank_draw.begin(), rank_draw.end(), 0.0);
  double busiest = 0;
  for (int rank = 0; rank < ranks(); ++rank) {
    const int node = topology_.ranks[rank].node;
    fetched[rank].intra_node += rank_draw[rank] * (node_share_[node] - shard_share_[rank]);
    fetched[rank].inter_node += rank_draw[rank] * (1 - node_share_[node]);
    served[rank].intra_node += shard_share_[rank] * (node_draw[node] - rank_draw[rank]);
    served[rank].inter_node += shard_share_[rank] * (total_draw - node_draw[node]);
    // Links are full duplex, and every exchange sends one of the two while it receives the other.
    busiest = std::max({busiest, Seconds(fetched[rank]), Seconds(served[rank])});
    cost.bytes_sent += head_traffic_bytes_ * (fetched[rank].intra_node + fetched[rank].inter_node);
  }
  const double latency = topology_.links.latency_seconds;
  cost.communication_seconds = busiest + kExchanges * latency;
  if (selective) {
    cost.communication_seconds += kSelectiveExchanges * latency +
                                  kSelectiveStallSecondsPerKey * workload_.tokens * workload_.clips;
  }
}

}  // namespace dsv::layout
