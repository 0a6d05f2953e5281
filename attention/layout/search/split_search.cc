#include "attention/layout/search/split_search.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include "attention/layout/search/fill.h"
#include "attention/layout/search/owner_cut.h"

namespace dsv::layout {
namespace {

// The number of assignments of heads to nodes that are priced in full.
constexpr int kPricedCuts = 2;
// The search tries this many values for the number of heads whose queries stay on their owning
// node.
constexpr int kLocalHeadCounts = 4;

// A team is the ranks of one node if rows are relayed between nodes, and otherwise all ranks.
struct Team {
  std::vector<int> ranks;
  std::vector<double> slowdowns;
};

std::vector<Team> TeamsOf(const CostModel& model) {
  const NodeMap& nodes = model.nodes();
  std::vector<Team> teams(nodes.relays() ? nodes.nodes() : 1);
  for (int rank = 0; rank < model.ranks(); ++rank) {
    Team& team = teams[nodes.relays() ? nodes.NodeOf(rank) : 0];
    team.ranks.push_back(rank);
    team.slowdowns.push_back(model.slowdown(rank));
  }
  return teams;
}

std::string Describe(const BlockLayout& items) {
  const auto split = std::ranges::count_if(
      items, [](const WorkItem& item) { return item.begin == 0 && item.end < 1; });
  if (split == 0) return "whole heads";
  return std::to_string(split) + (split == 1 ? " head" : " heads") + " split by queries";
}

class SplitSearch {
 public:
  explicit SplitSearch(Candidates& candidates)
      : candidates_(candidates), model_(candidates.model()), teams_(TeamsOf(model_)) {}

  // On slow links, a very sparse head takes longer to move than to compute. So each cut is tried
  // twice: once weighing only compute, and once with the transfer time added.
  void Run() {
    std::vector<Share> heads(candidates_.block().size());
    for (int head = 0; head < std::ssize(heads); ++head) heads[head] = {head, {0, model_.groups()}};
    if (teams_.size() == 1) {
      for (const double fetch : {0.0, model_.FetchSeconds(0)}) EnterWithin(heads, fetch);
      return;
    }
    std::vector<double> slowdowns;
    for (const Team& team : teams_) {
      double speed = 0;
      for (const double slowdown : team.slowdowns) speed += 1 / slowdown;
      slowdowns.push_back(1 / speed);
    }
    const Caps caps = CapsFor(static_cast<int>(heads.size()), slowdowns);
    // Sorted by a rough estimate of their time.
    std::multimap<double, std::vector<Share>> cuts;
    const auto add = [&](const std::vector<Share>& cut) {
      if (std::ranges::count(cuts | std::views::values, cut) > 0) return;
      cuts.emplace(RoughSeconds(cut, slowdowns), cut);
    };
    for (const double crossing : {0.0, model_.CrossingSeconds(0) / slowdowns[0]}) {
      const std::vector<Piece> pieces = PiecesOf(heads, 0, crossing);
      for (int cap = caps.least; cap <= caps.most; ++cap) add(FillInTurn(pieces, slowdowns, cap));
      if (crossing > 0) add(DealWhole(pieces, slowdowns));
    }
    for (const auto& [seconds, cut] : cuts | std::views::take(kPricedCuts)) EnterWithin(cut, 0);
    EnterWithLocalQueries(heads, slowdowns);
  }

 private:
  void EnterWithLocalQueries(const std::vector<Share>& heads,
                             const std::vector<double>& slowdowns) {
    const std::vector<int> light = HeadsThatSendLessWithLocalQueries(model_, candidates_.block());
    const int64_t stride = kernels::CeilDiv(std::ssize(light), kLocalHeadCounts);
    for (int64_t count = std::ssize(light); count > 0; count -= stride) {
      const auto local_heads = std::span(light).first(count);
      std::vector<Piece> others = PiecesOf(heads, 0, 0);
      std::erase_if(others, [&](const Piece& piece) {
        return std::ranges::count(local_heads, piece.head) > 0;
      });
      std::vector<Share> cut = CutByOwner(model_, candidates_.block(), local_heads);
      std::ranges::copy(DealWhole(std::move(others), slowdowns), std::back_inserter(cut));
      EnterWithin(cut, 0);
    }
  }

  double RoughSeconds(const std::vector<Share>& by_node,
                      const std::vector<double>& slowdowns) const {
    std::vector<double> compute(teams_.size());
    std::vector<double> crossing(teams_.size());
    for (const auto& [head, groups, node] : by_node) {
      const double share = static_cast<double>(groups.size()) / model_.groups();
      compute[node] += slowdowns[node] * model_.RangeSeconds(candidates_.block()[head], groups);
      crossing[node] += (1 + share) * model_.CrossingSeconds(node);
    }
    return std::ranges::max(compute) + std::ranges::max(crossing);
  }

  // Returns the work that is assigned to `bin`. `fetch_seconds` is the time to move all of a head's
  // queries, and also the time to move its keys.
  std::vector<Piece> PiecesOf(const std::vector<Share>& shares, int bin,
                              double fetch_seconds) const {
    std::vector<Piece> pieces;
    for (const Share& share : shares) {
      if (share.bin != bin) continue;
      const HeadLoad& head = candidates_.block()[share.head];
      const PartCost part = model_.PartOf(head);
      const double of_queries = static_cast<double>(share.groups.size()) / model_.groups();
      const double group_seconds = part.scaled_seconds / model_.ScaledGroups(head);
      // The groups of global queries are charged like the others, so this is only what they cost
      // beyond that.
      const double end_seconds =
          part.global_seconds - group_seconds * (model_.groups() - model_.ScaledGroups(head));
      pieces.push_back(
          {.head = share.head,
           .groups = share.groups,
           .group_weight = group_seconds + fetch_seconds / model_.groups(),
           .part_weight = part.fixed_seconds + fetch_seconds,
           .end_weight = share.groups.end == model_.groups() ? end_seconds : 0,
           .weight = model_.RangeSeconds(head, share.groups) + fetch_seconds * (1 + of_queries)});
    }
    return pieces;
  }

  // Enters each way of sharing the teams' work among their ranks as a candidate.
  void EnterWithin(const std::vector<Share>& by_team, double fetch_seconds) {
    std::vector<std::vector<Piece>> pieces;
    std::vector<Caps> caps;
    int most_extra = 0;
    for (int team = 0; team < std::ssize(teams_); ++team) {
      pieces.push_back(PiecesOf(by_team, team, fetch_seconds));
      caps.push_back(CapsFor(static_cast<int>(pieces.back().size()), teams_[team].slowdowns));
      most_extra = std::max(most_extra, caps.back().most - caps.back().least);
    }
    for (int extra = 0; extra <= most_extra; ++extra) {
      Enter([&](int team) {
        return FillInTurn(pieces[team], teams_[team].slowdowns, caps[team].least + extra);
      });
    }
    Enter([&](int team) { return DealWhole(pieces[team], teams_[team].slowdowns); });
    Enter([&](int team) { return SpreadHeaviest(pieces[team], teams_[team].slowdowns); });
  }

  template <typename SharesOf>
  void Enter(const SharesOf& shares_of) {
    const auto groups = static_cast<double>(model_.groups());
    BlockLayout items;
    std::vector<double> seconds(model_.ranks());
    for (int team = 0; team < std::ssize(teams_); ++team) {
      for (const Share& share : shares_of(team)) {
        const int rank = teams_[team].ranks[share.bin];
        items.push_back({share.head, rank, share.groups.begin / groups, share.groups.end / groups});
        seconds[rank] += model_.slowdown(rank) *
                         model_.RangeSeconds(candidates_.block()[share.head], share.groups);
        if (!candidates_.CouldBeBest(seconds[rank])) return;
      }
    }
    std::ranges::sort(items, {},
                      [](const WorkItem& item) { return std::pair(item.head, item.begin); });
    const std::string description = Describe(items);
    candidates_.Enter(std::move(items), description);
  }

  Candidates& candidates_;
  const CostModel& model_;
  std::vector<Team> teams_;
};

}  // namespace

void SearchSplits(Candidates& candidates) { SplitSearch(candidates).Run(); }

}  // namespace dsv::layout
