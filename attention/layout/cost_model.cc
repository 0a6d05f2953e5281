#include "attention/layout/cost_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "attention/layout/rounds.h"
#include "attention/layout/timeline.h"

namespace dsv::layout {
namespace {

// The forward pass's share of attention's compute, dense or sparse.
constexpr double kForwardShare = 0.3;
// With selective fetch, the device waits while the host learns how many rows travel. This time is
// assumed, not measured.
constexpr double kSelectiveStallSeconds = 300e-6;
// A key moves K and V, then dK and dV. A query moves Q and O, then dO and dQ. If the rows are not
// kept for the backward pass, two more tensors move.
constexpr int kTensorsPerRow = 4;

NodeMap NodesOf(const Topology& topology) {
  std::vector<int> labels(topology.ranks.size());
  std::ranges::transform(topology.ranks, labels.begin(), &Rank::node);
  return NodeMap(labels);
}

// Calls `visit` with the items of each head in turn.
template <typename Items, typename Visit>
void ForEachHead(Items& items, const Visit& visit) {
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::find_if(first, items.end(),
                                   [&](const auto& item) { return item.head != first->head; });
    visit(std::ranges::subrange(first, last));
    first = last;
  }
}

int64_t GlobalQueriesIn(const AttentionShape& shape, GroupRange range) {
  const auto token_at = [&](int64_t group) {
    return std::clamp(group * shape.group_size, shape.tokens, shape.all_tokens());
  };
  return token_at(range.end) - token_at(range.begin);
}

// The compute time of one head's global queries, each of which attends to every key.
double GlobalQuerySeconds(const Workload& workload) {
  const AttentionShape& shape = workload.shape;
  return workload.costs.dense_seconds_per_pair * shape.clips * shape.global_tokens *
         shape.all_tokens();
}

}  // namespace

// A work item that is not empty in the workload's clip.
struct CostModel::Part {
  int head;
  int rank;
  int round;
  bool selective;
  // The query groups that it computes, and the whole cells that it receives for them.
  GroupRange computed;
  GroupRange held;
  double share;  // Its share of the head's queries.
  double seconds;
  // The share of each rank's keys that it fetches. It fetches all keys in its own range of tokens.
  double key_draw;
};

// The traffic of each hop, for queries and for keys. A head's rows cross to a node in the first
// round that needs them, and its results leave after the last. The backward pass runs the rounds in
// reverse, so it swaps the two.
struct CostModel::Hops {
  struct Route {
    Route(const Shards& shards, int rounds)
        : to_tasks(shards, HopTraffic::Kind::kToTasks, rounds),
          across_first(shards, HopTraffic::Kind::kAcross, shards.nodes.relays() ? rounds : 0),
          across_last(across_first) {}

    HopTraffic to_tasks;
    HopTraffic across_first;
    HopTraffic across_last;
  };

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
  // A single group selects exactly the head's density.
  const double one_group = 1.0 / groups;
  return query_share <= one_group ? head.density : between(one_group, head.density);
}

bool IsSelective(const AttentionShape& shape, const HeadLoad& head, const WorkItem& item) {
  return item.selective && !head.dense && shape.may_fetch_selectively &&
         GlobalQueriesIn(shape, ItemGroups(item, shape.groups())) == 0;
}

CostModel::CostModel(Workload workload, Topology topology)
    : workload_(std::move(workload)),
      topology_(std::move(topology)),
      shards_(NodesOf(topology_), shape().groups()),
      head_bytes_(static_cast<double>(shape().all_tokens()) * shape().clips * shape().head_dim *
                  shape().element_bytes) {}

int64_t CostModel::cell_groups() const {
  return shape().groups_by_content ? std::max<int64_t>(1, kernels::kCell / shape().group_size) : 1;
}

double CostModel::HeadSeconds(const HeadLoad& head) const {
  const Costs& costs = workload_.costs;
  if (head.dense) return shape().clips * costs.HeadSeconds(shape().all_tokens(), std::nullopt);
  const double global_pairs = static_cast<double>(shape().tokens) * shape().global_tokens;
  return shape().clips * (costs.HeadSeconds(shape().tokens, head.density) +
                          global_pairs * costs.sparse_seconds_per_pair) +
         GlobalQuerySeconds(workload_);
}

PartCost CostModel::PartOf(const HeadLoad& head) const {
  if (head.dense) return {.scaled_seconds = HeadSeconds(head)};
  const Costs& costs = workload_.costs;
  const auto tokens = static_cast<double>(shape().tokens);
  const double rows = tokens * shape().clips;
  // A whole head's cost already includes one set of passes over the keys, among the terms that do
  // not depend on density.
  const double already_counted =
      std::min(costs.sparse_seconds_per_key,
               tokens * costs.selection_seconds_per_pair + costs.sparse_seconds_per_query);
  const double global_seconds = GlobalQuerySeconds(workload_);
  return {.fixed_seconds = costs.sparse_seconds_per_key * rows,
          .scaled_seconds = HeadSeconds(head) - already_counted * rows - global_seconds,
          .global_seconds = global_seconds};
}

int64_t CostModel::ScaledGroups(const HeadLoad& head) const {
  return head.dense ? groups() : kernels::CeilDiv(shape().tokens, shape().group_size);
}

double CostModel::RangeSeconds(const HeadLoad& head, GroupRange range) const {
  if (range.size() == groups()) return HeadSeconds(head);
  const PartCost part = PartOf(head);
  const int64_t scaled = ScaledGroups(head);
  const auto scaled_in_range =
      static_cast<double>(std::min(range.end, scaled) - std::min(range.begin, scaled));
  const auto global_in_range = static_cast<double>(GlobalQueriesIn(shape(), range));
  return part.fixed_seconds + scaled_in_range / scaled * part.scaled_seconds +
         global_in_range / std::max<int64_t>(1, shape().global_tokens) * part.global_seconds;
}

double CostModel::ShareSeconds(const HeadLoad& head, double share) const {
  if (share >= 1) return HeadSeconds(head);
  const PartCost part = PartOf(head);
  return part.fixed_seconds + share * part.scaled_seconds;
}

// The speed of the last hop, which brings rows to the rank that computes with them.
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
  // A group always selects its own tokens. We assume that the other selected keys are spread evenly
  // over the clip.
  const double elsewhere = std::max(0.0, KeyUnion(head, query_share, groups()) - query_share);
  const double video_rows = query_share < 1 ? elsewhere / (1 - query_share) : 1;
  // Every query attends to the global keys, so all of those are fetched.
  const double global_share = static_cast<double>(shape().global_tokens) / shape().all_tokens();
  const double rows = video_rows + global_share * (1 - video_rows);
  // Every rank that owns part of a cell sends its contribution to all of that cell's tail means.
  const double holders =
      shape().groups_by_content
          ? std::clamp<double>(static_cast<double>(kernels::kCell) * ranks() / shape().tokens, 1,
                               ranks())
          : 1;
  return rows + holders * kTailShare +
         static_cast<double>(shape().selection_channels) / (kTensorsPerRow * shape().head_dim);
}

bool CostModel::FetchSelectively(const BlockLoad& block, BlockLayout& items) const {
  bool any = false;
  std::vector<double> node_share(nodes().nodes());
  ForEachHead(items, [&](auto parts) {
    const auto of_node = [&](const WorkItem& item) -> double& {
      return node_share[nodes().NodeOf(item.rank)];
    };
    for (const WorkItem& item : parts) of_node(item) = 0;
    for (const WorkItem& item : parts) of_node(item) += QueryShare(item.begin, item.end);
    for (WorkItem& item : parts) {
      const double share = nodes().relays() ? of_node(item) : QueryShare(item.begin, item.end);
      item.selective = SelectiveTraffic(block[item.head], share) < 1;
      any |= item.selective = IsSelective(shape(), block[item.head], item);
    }
  });
  return any;
}

double CostModel::QueryShare(double begin, double end) const {
  return static_cast<double>(GroupAt(end, groups()) - GroupAt(begin, groups())) / groups();
}

std::vector<CostModel::Part> CostModel::PartsOf(const BlockLoad& block,
                                                const BlockLayout& items) const {
  const std::vector<int> rounds = RoundsOf(shape(), block, items, ranks());
  const int64_t cell = cell_groups();
  std::vector<Part> parts;
  parts.reserve(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    const WorkItem& item = items[i];
    const HeadLoad& head = block[item.head];
    const GroupRange computed = ItemGroups(item, groups());
    if (computed.size() == 0) continue;
    const double share = static_cast<double>(computed.size()) / groups();
    const bool selective = IsSelective(shape(), head, item);
    GroupRange held = computed;
    if (!head.dense) {
      held = {held.begin / cell * cell,
              std::min(groups(), kernels::CeilDiv(held.end, cell) * cell)};
    }
    parts.push_back({item.head, item.rank, rounds[i], selective, computed, held, share,
                     RangeSeconds(head, computed) * slowdown(item.rank),
                     selective ? SelectiveTraffic(head, share) : 1});
  }
  return parts;
}

BlockCost CostModel::Price(const BlockLoad& block, const BlockLayout& items) const {
  const AttentionFootprint& footprint = workload_.footprint;
  const double rows = static_cast<double>(shape().all_tokens()) * shape().clips;
  const std::vector<Part> parts = PartsOf(block, items);
  BlockCost cost;
  cost.rank_seconds.resize(ranks());
  cost.rank_memory_bytes.resize(ranks());
  for (const Part& part : parts) {
    cost.rank_seconds[part.rank] += part.seconds;
    cost.rank_memory_bytes[part.rank] +=
        rows * (part.held.size() * footprint.bytes_per_query / groups() + footprint.bytes_per_key);
  }
  cost.compute_seconds = std::ranges::max(cost.rank_seconds);
  cost.excess_bytes =
      std::max(0.0, std::ranges::max(cost.rank_memory_bytes) - topology_.attention_memory_bytes);
  if (ranks() > 1) PriceCommunication(block, parts, cost);
  return cost;
}

// Adds the traffic between nodes.
void CostModel::AddCrossings(const BlockLoad& block, const std::vector<Part>& parts,
                             Hops& hops) const {
  // What all of one node's work items need of one head.
  struct Need {
    int first_round = std::numeric_limits<int>::max();
    int last_round = 0;
    double query_share = 0;
    double key_draw = 0;
    bool selective = true;
    bool drawn = false;
    int64_t held_until = 0;
  };
  std::vector<Need> needs(nodes().nodes());
  ForEachHead(parts, [&](auto of_head) {
    for (const Part& part : of_head) needs[nodes().NodeOf(part.rank)] = {};
    for (const Part& part : of_head) {
      Need& need = needs[nodes().NodeOf(part.rank)];
      need.first_round = std::min(need.first_round, part.round);
      need.last_round = std::max(need.last_round, part.round);
      need.query_share += part.share;
      need.key_draw = std::max(need.key_draw, part.key_draw);
      need.selective &= part.selective;
    }
    for (auto part = of_head.begin(); part != of_head.end(); ++part) {
      const int node = nodes().NodeOf(part->rank);
      Need& need = needs[node];
      const auto draw = [&](Hops::Route& route, GroupRange range, double weight) {
        route.across_first.Draw(need.first_round, node, range, weight);
        route.across_last.Draw(need.last_round, node, range, weight);
      };
      if (!std::exchange(need.drawn, true)) {
        if (need.selective) {
          need.key_draw =
              std::max(need.key_draw, SelectiveTraffic(block[part->head], need.query_share));
        }
        draw(hops.keys, {0, groups()}, need.key_draw);
      }
      // Adjacent parts on the same node fetch their rows together.
      const Part& first = *part;
      while (part + 1 != of_head.end() && nodes().NodeOf(part[1].rank) == node) ++part;
      if (need.key_draw < 1) {
        draw(hops.keys, {first.computed.begin, part->computed.end}, 1 - need.key_draw);
      }
      draw(hops.queries, {std::max(first.held.begin, need.held_until), part->held.end}, 1);
      need.held_until = part->held.end;
    }
  });
}

void CostModel::PriceCommunication(const BlockLoad& block, const std::vector<Part>& parts,
                                   BlockCost& cost) const {
  const int round_count = std::ranges::max(parts, {}, &Part::round).round + 1;
  const bool selective = std::ranges::any_of(parts, &Part::selective);
  Hops hops = {{shards_, round_count}, {shards_, round_count}};
  std::vector<double> compute(round_count * ranks());
  std::vector<double> kept(ranks());
  for (const Part& part : parts) {
    compute[part.round * ranks() + part.rank] += part.seconds;
    kept[part.rank] += 2 * head_bytes_ * (1 + static_cast<double>(part.held.size()) / groups());
    hops.queries.to_tasks.Draw(part.round, part.rank, part.held);
    hops.keys.to_tasks.DrawEvenly(part.round, part.rank, part.key_draw);
    if (part.key_draw < 1) {
      hops.keys.to_tasks.Draw(part.round, part.rank, part.computed, 1 - part.key_draw);
    }
  }
  if (nodes().relays()) AddCrossings(block, parts, hops);
  const bool keeps = std::ranges::max(kept) <= shape().kept_row_bytes;
  if (keeps) cost.kept_row_bytes = std::ranges::max(kept);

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
    // All queries travel before any task selects.
    (selective ? selecting : forward[round].delivery_seconds) +=
        transfer(queries, &Loads::first, 1);
    forward[round].delivery_seconds += transfer(keys, &Loads::first, 2);
    forward[round].return_seconds = transfer(queries, &Loads::last, 1);
    backward[round].delivery_seconds = transfer(queries, &Loads::last, keeps ? 1 : 3);
    if (!keeps) backward[round].delivery_seconds += transfer(keys, &Loads::last, 2);
    backward[round].return_seconds =
        transfer(queries, &Loads::first, 1) + transfer(keys, &Loads::first, 2);
    // Selective fetch adds four exchanges: key features, requests, the tail and its gradients.
    // Their bytes are already counted with the keys, so only their latency is added.
    for (int i = 0; selective && i < 4; ++i) selecting += transfer(keys, &Loads::first, 0);
  }
  if (selective) cost.link_seconds += kSelectiveStallSeconds;
  const double seconds = selecting + PassSeconds(forward, compute, kForwardShare, false) +
                         PassSeconds(backward, compute, 1 - kForwardShare, true);
  cost.communication_seconds = std::max(0.0, seconds - cost.compute_seconds);
}

}  // namespace dsv::layout
