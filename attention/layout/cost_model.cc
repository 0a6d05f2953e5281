#include "attention/layout/cost_model.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "attention/layout/rounds.h"

namespace dsv::layout {
namespace {

// The fraction of attention's compute time that the forward pass takes, whether dense or sparse.
constexpr double kForwardShare = 0.3;
// With selective fetch, the device is idle while the host reads back the number of rows to
// transfer. The length of that stall is an assumption, not a measurement.
constexpr double kSelectiveStallSeconds = 300e-6;
// Four tensors are transferred for each key (K, V and their gradients), and four for each query (Q,
// O and their gradients). If the backward pass refetches its inputs, both counts rise to six.
constexpr int kTensorsPerRow = 4;

NodeMap NodesOf(const Topology& topology) {
  std::vector<int> labels(topology.ranks.size());
  std::ranges::transform(topology.ranks, labels.begin(), &Rank::node);
  return NodeMap(labels);
}

template <typename Items, typename Field, typename Visit>
void ForEachRun(Items&& items, Field field, const Visit& visit) {
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::find_if(first, items.end(),
                                   [&](const auto& item) { return item.*field != *first.*field; });
    visit(std::span(first, last));
    first = last;
  }
}

// Returns the part of a sparse head's time that does not depend on its density.
double OverheadSeconds(const Costs& costs, const RangeWork& work) {
  return work.pairs * costs.selection_seconds_per_pair +
         work.queries * costs.sparse_seconds_per_query;
}

// The ranges of queries that a rank or node computes, and the first and last rounds that use them.
struct Need {
  void Add(int round, TokenRange range) {
    first_round = std::min(first_round, round);
    last_round = std::max(last_round, round);
    queries.push_back(range);
  }

  int first_round = std::numeric_limits<int>::max();
  int last_round = 0;
  std::vector<TokenRange> queries;
};

}  // namespace

// A WorkItem that covers at least one query in a clip of the modelled size.
struct CostModel::Part {
  int key_head;
  int node;
  int rank;
  int head;
  int round;
  bool selective;
  // `computed` is the queries that the rank computes, and `received` the queries that it receives.
  // `received` is larger if the rank needs neighbouring queries too; see QueryGroups::WholeCells.
  TokenRange computed;
  TokenRange received;
  double share;  // This part's fraction of the head's work.
  double seconds;
};

// The traffic of queries and of keys on each hop (transfer; see traffic.h). A node receives a
// head's rows in the first round (see rounds.h) that needs the head, and sends back the results
// after the last round that does. The backward pass reverses the rounds, swapping first and last.
struct CostModel::Hops {
  struct Route {
    Route(const Shards& shards, int rounds)
        : to_tasks(shards, HopTraffic::Kind::kToTasks, rounds),
          across_first(shards, HopTraffic::Kind::kAcross, shards.nodes.relays() ? rounds : 0),
          across_last(across_first),
          received(shards.nodes.ranks()) {}

    void AddFetchAcross(const Need& need, int node, TokenRange range, double weight) {
      across_first.AddFetch(need.first_round, node, range, weight);
      across_last.AddFetch(need.last_round, node, range, weight);
    }

    HopTraffic to_tasks;
    HopTraffic across_first;
    HopTraffic across_last;
    std::vector<double> received;  // The number of rows that each rank must allocate for one clip.
  };

  int rounds;
  Route queries;
  Route keys;
};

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
  // The smallest range is one query group. A group's queries all attend to the same keys, so the
  // group as a whole selects the fraction `density` of the keys.
  const double one_group = 1.0 / groups;
  return query_share <= one_group ? head.density : between(one_group, head.density);
}

CostModel::CostModel(Workload workload, Topology topology)
    : workload_(std::move(workload)),
      topology_(std::move(topology)),
      groups_(shape().Groups()),
      shards_(NodesOf(topology_), groups_.tokens(), shape().group_size),
      head_bytes_(static_cast<double>(shape().all_tokens()) * shape().clips * shape().head_dim *
                  shape().element_bytes) {
  // A sparse head's overhead (see OverheadSeconds) includes one read of all keys. If the head is
  // split, every rank repeats that read, so the ranks share only the remaining overhead.
  const double whole = OverheadSeconds(workload_.costs, groups_.WorkOf(groups_.all()));
  const double reading =
      static_cast<double>(shape().tokens) * workload_.costs.sparse_seconds_per_key;
  if (whole > reading) divisible_overhead_ = 1 - reading / whole;
}

double CostModel::RangeSeconds(const HeadLoad& head, GroupRange range) const {
  const Costs& costs = workload_.costs;
  const RangeWork work = groups_.WorkOf(range);
  const auto global_tokens = static_cast<double>(shape().global_tokens);
  const double pairs = work.pairs * (head.dense ? 1 : head.density) + work.queries * global_tokens;
  // The queries of global tokens, such as text, always use dense attention.
  const double global_pairs =
      work.global_queries * (groups_.video().full() ? shape().all_tokens() : global_tokens);
  if (head.dense) return shape().clips * (pairs + global_pairs) * costs.dense_seconds_per_pair;

  double overhead = OverheadSeconds(costs, work);
  if (range != groups_.all()) {
    overhead = overhead * divisible_overhead_ + work.keys * costs.sparse_seconds_per_key;
  }
  return shape().clips * (pairs * costs.sparse_seconds_per_pair + overhead +
                          global_pairs * costs.dense_seconds_per_pair);
}

// Returns the bytes per second of the final transfer to the rank that computes with the rows.
double CostModel::SpeedToTasks() const {
  return nodes().nodes() == 1 || nodes().relays() ? topology_.links.intra_node_bytes_per_second
                                                  : topology_.links.inter_node_bytes_per_second;
}

double CostModel::FetchSeconds(int rank) const {
  return kTensorsPerRow * head_bytes_ * std::max(0.0, 1 - shards_.supply[rank]) / SpeedToTasks();
}

double CostModel::CrossingSeconds(int node) const {
  if (!nodes().relays()) return 0;
  return kTensorsPerRow * head_bytes_ * std::max(0.0, 1 - shards_.node_share[node]) /
         (nodes().Members(node).size() * topology_.links.inter_node_bytes_per_second);
}

double CostModel::SelectiveTraffic(const HeadLoad& head, double query_share) const {
  if (head.dense || !shape().may_fetch_selectively) return 1;
  // A range of queries always selects the keys of the range's tokens. We assume that the other
  // selected keys are spread evenly over the clip.
  const double elsewhere =
      std::max(0.0, KeyUnion(head, query_share, groups_.count()) - query_share);
  const double video_rows = query_share < 1 ? elsewhere / (1 - query_share) : 1;
  // Every query attends to the global tokens, such as text, so all of their keys are fetched.
  const double global_share = static_cast<double>(shape().global_tokens) / shape().all_tokens();
  const double rows = video_rows + global_share * (1 - video_rows);
  // Each mean key of the tail (see kTailShare) averages keys from anywhere in a cell (a range of up
  // to kCell tokens). So every rank that holds part of the cell sends a partial sum for each mean.
  const double mean_segment = static_cast<double>(shape().tokens) / groups_.video().size();
  const double cell = std::min<double>(kernels::kCell, mean_segment);
  const double holders =
      shape().groups_by_content ? std::max(1.0, cell * ranks() / shape().tokens) : 1;
  return rows + holders * kTailShare +
         static_cast<double>(shape().selection_channels) / (kTensorsPerRow * shape().head_dim);
}

bool CostModel::IsSelective(const HeadLoad& head, const WorkItem& item) const {
  return item.selective && !head.dense && shape().may_fetch_selectively &&
         groups_.Tokens(groups_.Of(item)).end <= shape().tokens;
}

bool CostModel::FetchSelectively(const BlockLoad& block, BlockLayout& items) const {
  bool any = false;
  std::vector<double> node_share(nodes().nodes());
  const auto share_of = [&](const WorkItem& item) { return groups_.ShareOf(groups_.Of(item)); };
  ForEachRun(items, &WorkItem::head, [&](std::span<WorkItem> parts) {
    const auto of_node = [&](const WorkItem& item) -> double& {
      return node_share[nodes().NodeOf(item.rank)];
    };
    for (const WorkItem& item : parts) of_node(item) = 0;
    for (const WorkItem& item : parts) of_node(item) += share_of(item);
    for (WorkItem& item : parts) {
      const double share = nodes().relays() ? of_node(item) : share_of(item);
      item.selective = SelectiveTraffic(block[item.head], share) < 1;
      any |= item.selective = IsSelective(block[item.head], item);
    }
  });
  return any;
}

// Returns the items that are not empty, sorted by key head, then node, then rank.
std::vector<CostModel::Part> CostModel::PartsOf(const BlockLoad& block,
                                                const BlockLayout& items) const {
  const std::vector<int> rounds = RoundsOf(*this, block, items);
  std::vector<Part> parts;
  parts.reserve(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    const WorkItem& item = items[i];
    const HeadLoad& head = block[item.head];
    const GroupRange range = groups_.Of(item);
    if (range.size() == 0) continue;
    const TokenRange computed = groups_.Tokens(range);
    const bool takes_cells = shape().groups_by_content && !head.dense;
    parts.push_back({.key_head = item.head / shape().heads_per_key,
                     .node = nodes().NodeOf(item.rank),
                     .rank = item.rank,
                     .head = item.head,
                     .round = rounds[i],
                     .selective = IsSelective(head, item),
                     .computed = computed,
                     .received = takes_cells ? groups_.WholeCells(computed) : computed,
                     .share = groups_.ShareOf(range),
                     .seconds = RangeSeconds(head, range) * slowdown(item.rank)});
  }
  std::ranges::stable_sort(
      parts, {}, [](const Part& part) { return std::tie(part.key_head, part.node, part.rank); });
  return parts;
}

BlockCost CostModel::Predict(const BlockLoad& block, const BlockLayout& items) const {
  const AttentionFootprint& footprint = workload_.footprint;
  const std::vector<Part> parts = PartsOf(block, items);
  const Hops hops = CountTraffic(block, parts);
  BlockCost cost = {.rank_seconds = std::vector<double>(ranks())};
  for (const Part& part : parts) cost.rank_seconds[part.rank] += part.seconds;
  double most_rows = 0;
  for (int rank = 0; rank < ranks(); ++rank) {
    const double queries = hops.queries.received[rank];
    const double keys = hops.keys.received[rank];
    cost.rank_memory_bytes.push_back(
        shape().clips * (queries * footprint.bytes_per_query + keys * footprint.bytes_per_key));
    most_rows = std::max(most_rows, queries + keys);
  }
  cost.compute_seconds = std::ranges::max(cost.rank_seconds);
  cost.excess_bytes =
      std::max(0.0, std::ranges::max(cost.rank_memory_bytes) - topology_.attention_memory_bytes);
  if (ranks() == 1) return cost;
  // A rank keeps two rows for each query (Q and O) and two for each key (K and V).
  const double kept = 2 * head_bytes_ * most_rows / groups_.tokens();
  if (kept <= shape().kept_row_bytes) cost.kept_row_bytes = kept;
  PredictTransfers(parts, hops, cost);
  return cost;
}

// Records in `hops` the key traffic of `parts`, which must all read one key head. The parts share a
// rank, or share a node if `across` is set. `across` selects the transfer between nodes.
void CostModel::AddKeyTraffic(const BlockLoad& block, std::span<const Part> parts, bool across,
                              Hops& hops) const {
  Need need;
  double query_share = 0;
  for (const Part& part : parts) {
    need.Add(part.round, part.computed);
    query_share += part.share;
  }
  const Part& first = parts.front();
  const auto add_fetch = [&](TokenRange range, double weight) {
    if (across) return hops.keys.AddFetchAcross(need, first.node, range, weight);
    hops.keys.to_tasks.AddFetch(need.first_round, first.rank, range, weight);
  };
  const double share = std::ranges::all_of(parts, &Part::selective)
                           ? SelectiveTraffic(block[first.head], std::min(query_share, 1.0))
                           : 1;
  for (const TokenRange& range : groups_.VisibleFrom(need.queries)) {
    add_fetch(range, share);
    if (!across) hops.keys.received[first.rank] += range.size();
  }
  if (share >= 1) return;
  // A range of queries always selects the keys of the range's tokens, so those keys all travel.
  for (const TokenRange& range : need.queries) add_fetch(range, 1 - share);
}

// Records in `hops` the traffic of the queries that `parts` fetch from other nodes. The parts must
// all be on one node and read the same key head.
void CostModel::AddQueryTrafficAcross(std::span<const Part> parts, Hops& hops) const {
  const int first_head = parts.front().key_head * shape().heads_per_key;
  for (int head = first_head; head < first_head + shape().heads_per_key; ++head) {
    Need need;
    for (const Part& part : parts) {
      if (part.head == head) need.Add(part.round, part.received);
    }
    for (const TokenRange& range : mask::Merged(std::move(need.queries))) {
      hops.queries.AddFetchAcross(need, parts.front().node, range, 1);
    }
  }
}

CostModel::Hops CostModel::CountTraffic(const BlockLoad& block, std::span<const Part> parts) const {
  const int rounds = std::ranges::max(parts, {}, &Part::round).round + 1;
  Hops hops = {rounds, {shards_, rounds}, {shards_, rounds}};
  for (const Part& part : parts) {
    hops.queries.received[part.rank] += part.received.size();
    hops.queries.to_tasks.AddFetch(part.round, part.rank, part.received);
  }
  ForEachRun(parts, &Part::key_head, [&](std::span<const Part> of_keys) {
    ForEachRun(of_keys, &Part::rank,
               [&](std::span<const Part> of_rank) { AddKeyTraffic(block, of_rank, false, hops); });
    if (!nodes().relays()) return;
    ForEachRun(of_keys, &Part::node, [&](std::span<const Part> of_node) {
      AddKeyTraffic(block, of_node, true, hops);
      AddQueryTrafficAcross(of_node, hops);
    });
  });
  return hops;
}

void CostModel::PredictTransfers(std::span<const Part> parts, const Hops& hops,
                                 BlockCost& cost) const {
  const int round_count = hops.rounds;
  const bool selective = std::ranges::any_of(parts, &Part::selective);
  const bool keeps = cost.kept_row_bytes > 0;
  std::vector<double> compute(round_count * ranks());
  for (const Part& part : parts) compute[part.round * ranks() + part.rank] += part.seconds;

  struct Loads {
    HopLoad to_tasks, first, last;
  };
  const auto loads_of = [&](const Hops::Route& route, int round) -> Loads {
    if (!nodes().relays()) return {route.to_tasks.Load(round)};
    return {route.to_tasks.Load(round), route.across_first.Load(round),
            route.across_last.Load(round)};
  };
  const Links& links = topology_.links;
  const auto hop = [&](const HopLoad& load, double tensors, bool across) {
    if (load.total == 0) return 0.0;
    const double bytes = tensors * head_bytes_;
    const bool between_nodes = across || (nodes().nodes() > 1 && !nodes().relays());
    cost.bytes_sent += bytes * load.total;
    if (between_nodes) cost.bytes_between_nodes += bytes * load.total;
    const double seconds =
        links.latency_seconds +
        bytes * load.busiest / (across ? links.inter_node_bytes_per_second : SpeedToTasks());
    cost.link_seconds += seconds;
    return seconds;
  };
  const auto transfer = [&](const Loads& loads, HopLoad Loads::* across, double tensors) {
    return hop(loads.to_tasks, tensors, false) + hop(loads.*across, tensors, true);
  };

  std::vector<RoundTransfers> forward(round_count);
  std::vector<RoundTransfers> backward(round_count);
  double selecting = selective ? kSelectiveStallSeconds : 0;
  for (int round = 0; round < round_count; ++round) {
    const Loads queries = loads_of(hops.queries, round);
    const Loads keys = loads_of(hops.keys, round);
    // With selective fetch, the queries of all rounds are sent first, so that the ranks can choose
    // their keys. That transfer overlaps no compute.
    (selective ? selecting : forward[round].delivery_seconds) +=
        transfer(queries, &Loads::first, 1);
    forward[round].delivery_seconds += transfer(keys, &Loads::first, 2);
    forward[round].return_seconds = transfer(queries, &Loads::last, 1);
    backward[round].delivery_seconds = transfer(queries, &Loads::last, keeps ? 1 : 3);
    if (!keeps) backward[round].delivery_seconds += transfer(keys, &Loads::last, 2);
    backward[round].return_seconds =
        transfer(queries, &Loads::first, 1) + transfer(keys, &Loads::first, 2);
    // Selective fetch adds four exchanges: low-rank key features, requests for keys, mean keys and
    // values, and the means' gradients. SelectiveTraffic counts the bytes, so add only latency.
    for (int i = 0; selective && i < 4; ++i) selecting += transfer(keys, &Loads::first, 0);
  }
  if (selective) cost.link_seconds += kSelectiveStallSeconds;
  const double seconds = selecting + PassSeconds(forward, compute, kForwardShare, false) +
                         PassSeconds(backward, compute, 1 - kForwardShare, true);
  cost.communication_seconds = std::max(0.0, seconds - cost.compute_seconds);
}

}  // namespace dsv::layout
