#include "attention/exchange/route_plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "attention/mask/mask.h"

namespace dsv::attention {
namespace {

using layout::CountTokens;

// The tokens of one head that one node needs, and the first and last rounds that need them.
struct Need {
  int first_round = 0;
  int last_round = 0;
  std::vector<TokenRange> tokens;  // Ascending ranges, with gaps between them.
};

using Needs = std::map<int64_t, Need>;  // By head.

bool Overlap(std::span<const TokenRange> shards) {
  int64_t covered = 0;
  for (const TokenRange& shard : shards) {
    if (shard.size() == 0) continue;
    if (shard.begin < covered) return true;
    covered = shard.end;
  }
  return false;
}

class RoutePlanner {
 public:
  RoutePlanner(const RouteShape& shape, const layout::NodeMap& nodes, int rank)
      : shape_(shape), nodes_(nodes), rank_(rank), node_(nodes.NodeOf(rank)) {
    sources_by_relay_.resize(nodes.ranks());
    for (int source = 0; source < nodes.ranks(); ++source) {
      sources_by_relay_[nodes.Relay(source, node_)].push_back(source);
    }
    plan_.rounds.resize(shape.requests.size());
    plan_.relayed = nodes.relays();
    plan_.shards_overlap = Overlap(shape.shards);
    plan_.arrives_in_order = !plan_.relayed && !plan_.shards_overlap && !shape.filterable;
  }

  RoutePlan Run() && {
    if (plan_.relayed) PlanAcross();
    const int64_t before = plan_.bounds.back();
    for (int round = 0; round < rounds(); ++round) PlanFromRelay(round);
    plan_.store_is_shared = plan_.bounds.back() - before > plan_.store_rows;
    for (int round = 0; round < rounds(); ++round) PlanAtTask(round);
    return std::move(plan_);
  }

 private:
  // Locates consecutive tokens of one clip and head in a buffer. `row` is the first token's row
  // index, and `stride` is the number of rows from one token to the next.
  struct Column {
    int64_t row;
    int64_t stride;
  };

  int rounds() const { return static_cast<int>(plan_.rounds.size()); }

  // Adds a side (see RoutePlan) to the plan, and returns the side's index. `add_piece(peer)` must
  // call AddRows for the rows that go to or come from that peer.
  template <typename AddPiece>
  int AddSide(const AddPiece& add_piece) {
    const int side = static_cast<int>(plan_.bounds.size() - 1) / nodes_.ranks();
    for (int peer = 0; peer < nodes_.ranks(); ++peer) {
      plan_.bounds.push_back(plan_.bounds.back());
      add_piece(peer);
    }
    return side;
  }

  // Lists the rows of the tokens in `ranges` that rank `source` owns, ordered by token, clip and
  // head. `locate(token, clip, i)` must return the Column of head i, for each i < `heads`.
  template <typename Locate>
  void AddRows(std::span<const TokenRange> ranges, int source, int64_t heads, const Locate& locate,
               bool listed = true) {
    const int64_t columns = shape_.batch * heads;
    for (const TokenRange& range : ranges) {
      const TokenRange held = range.Intersect(shape_.shards[source]);
      if (held.size() == 0) continue;
      for (int64_t i = 0; listed && i < columns; ++i) {
        const Column column = locate(held.begin, i / heads, i % heads);
        plan_.runs.push_back(
            {plan_.bounds.back() + i, columns, column.row, column.stride, held.size()});
      }
      plan_.bounds.back() += held.size() * columns;
      if (listed) plan_.listed_places = plan_.bounds.back();
    }
  }

  Column AtOwner(int64_t token, int64_t clip, int64_t head) const {
    const TokenRange owned = shape_.shards[rank_];
    return {(clip * owned.size() + token - owned.begin) * shape_.heads + head, shape_.heads};
  }

  Column InStore(int source, int64_t token, int64_t clip, int64_t head) const {
    const int64_t earlier =
        CountTokens(needs_[node_].at(head).tokens, {shape_.shards[source].begin, token});
    return {store_starts_.at({head, source}) + earlier * shape_.batch + clip, shape_.batch};
  }

  void FindNeeds() {
    needs_.resize(nodes_.nodes());
    for (int round = 0; round < rounds(); ++round) {
      for (int rank = 0; rank < nodes_.ranks(); ++rank) {
        const RowRequest& request = shape_.requests[round][rank];
        for (const int64_t head : request.heads) {
          Need& need = needs_[nodes_.NodeOf(rank)].try_emplace(head, Need{round}).first->second;
          need.last_round = round;
          need.tokens.insert(need.tokens.end(), request.tokens.begin(), request.tokens.end());
        }
      }
    }
    for (Needs& needs : needs_) {
      for (auto& [head, need] : needs) need.tokens = mask::Merged(std::move(need.tokens));
    }
  }

  void PlanAcross() {
    FindNeeds();
    for (const auto& [head, need] : needs_[node_]) {
      for (const int source : sources_by_relay_[rank_]) {
        store_starts_[{head, source}] = plan_.store_rows;
        plan_.store_rows += CountTokens(need.tokens, shape_.shards[source]) * shape_.batch;
      }
    }
    const bool spans_rounds = std::ranges::any_of(needs_, [](const Needs& needs) {
      return std::ranges::any_of(needs, [](const auto& each) {
        return each.second.first_round != each.second.last_round;
      });
    });
    for (int round = 0; round < rounds(); ++round) {
      RoutePlan::Round& hops = plan_.rounds[round];
      hops.across_first = AcrossHop(round, &Need::first_round);
      hops.across_last = spans_rounds ? AcrossHop(round, &Need::last_round) : hops.across_first;
    }
  }

  RoutePlan::Hop AcrossHop(int round, int Need::* when) {
    RoutePlan::Hop hop;
    hop.owner_side = AddSide([&](int relay) {
      const int node = nodes_.NodeOf(relay);
      if (nodes_.Relay(rank_, node) != relay) return;
      for (const auto& each : needs_[node]) {
        if (each.second.*when != round) continue;
        AddRows(each.second.tokens, rank_, 1, [&](int64_t token, int64_t clip, int64_t) {
          return AtOwner(token, clip, each.first);
        });
      }
    });
    hop.task_side = AddSide([&](int source) {
      if (nodes_.Relay(source, node_) != rank_) return;
      for (const auto& each : needs_[node_]) {
        if (each.second.*when != round) continue;
        AddRows(each.second.tokens, source, 1, [&](int64_t token, int64_t clip, int64_t) {
          return InStore(source, token, clip, each.first);
        });
      }
    });
    for (int node = 0; node < nodes_.nodes(); ++node) {
      for (const auto& [head, need] : needs_[node]) {
        if (need.*when != round) continue;
        int64_t inside = 0;
        for (const int member : nodes_.Members(node)) {
          inside += CountTokens(need.tokens, shape_.shards[member]);
        }
        hop.crosses_ranks |= plan_.shards_overlap || inside < CountTokens(need.tokens);
      }
    }
    return hop;
  }

  void PlanFromRelay(int round) {
    RoutePlan::Hop& hop = plan_.rounds[round].to_tasks;
    hop.owner_side = AddSide([&](int peer) {
      const RowRequest& request = shape_.requests[round][peer];
      if (request.heads.empty()) return;
      hop.crosses_ranks |=
          plan_.shards_overlap ||
          CountTokens(request.tokens, shape_.shards[peer]) < CountTokens(request.tokens);
      if (plan_.relayed && nodes_.NodeOf(peer) != node_) return;
      for (const int source : sources_by_relay_[rank_]) {
        AddRows(request.tokens, source, std::ssize(request.heads),
                [&](int64_t token, int64_t clip, int64_t index) {
                  const int64_t head = request.heads[index];
                  return plan_.relayed ? InStore(source, token, clip, head)
                                       : AtOwner(token, clip, head);
                });
      }
    });
  }

  void PlanAtTask(int round) {
    const RowRequest& request = shape_.requests[round][rank_];
    const int64_t heads = std::ssize(request.heads);
    const auto locate = [&](int64_t token, int64_t clip, int64_t index) -> Column {
      const int64_t earlier = CountTokens(request.tokens, {0, token});
      return {(earlier * shape_.batch + clip) * heads + index, shape_.batch * heads};
    };
    plan_.rounds[round].task_shape = {CountTokens(request.tokens), shape_.batch, heads};
    plan_.rounds[round].to_tasks.task_side = AddSide([&](int relay) {
      for (const int source : sources_by_relay_[relay]) {
        AddRows(request.tokens, source, heads, locate, /*listed=*/!plan_.arrives_in_order);
      }
    });
  }

  const RouteShape& shape_;
  const layout::NodeMap& nodes_;
  int rank_;
  int node_;
  // Entry r lists the owning ranks whose rows rank r sends or forwards to this node's tasks.
  std::vector<std::vector<int>> sources_by_relay_;
  std::vector<Needs> needs_;  // By node.
  // Maps (head, owning rank) to the index of that pair's first row in the store (see route_plan.h).
  std::map<std::pair<int64_t, int>, int64_t> store_starts_;
  RoutePlan plan_;
};

}  // namespace

RoutePlan PlanRoute(const RouteShape& shape, const layout::NodeMap& nodes, int rank) {
  return RoutePlanner(shape, nodes, rank).Run();
}

}  // namespace dsv::attention
