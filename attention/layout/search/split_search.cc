#include "attention/layout/search/split_search.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include "attention/layout/search/fill.h"
#include "attention/layout/search/owner_cut.h"

namespace dsv::layout {
namespace {

// Only this number of the best assignments of heads to nodes get a full search within each node.
constexpr int kSearchedAssignments = 2;
// With more ranks than this, the cost model is slow to evaluate, so a rough estimate discards most
// assignments of heads to nodes, and the search within nodes is shortened.
constexpr int kMostRanksForFullSearch = 64;
// The search also tries giving each rank up to this many more pieces (parts of heads) than balance
// requires. Smaller pieces let more of the transfers overlap compute.
constexpr int kExtraPieces = 2;
// Very sparse heads may be split so that each node computes the queries of its tokens (see
// owner_cut.h). The search tries at most this many values for the number of heads split that way.
constexpr int kLocalHeadCounts = 4;

// A team is a set of ranks among which work is balanced. Each node is a team if data between nodes
// goes through relay ranks (see NodeMap::relays). Otherwise all ranks form one team.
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

  void Run() {
    std::vector<Piece> heads(candidates_.block().size());
    for (int head = 0; head < std::ssize(heads); ++head)
      heads[head] = {head, model_.groups().all()};
    if (teams_.size() == 1) {
      SearchWithinTeams(heads, 0);
      // On slow links, a very sparse head takes longer to transfer than to compute. If there is
      // such a head, search again with the transfer time added to each head's cost.
      const double fetch = model_.FetchSeconds(0);
      const auto is_light = [&](const HeadLoad& head) { return model_.HeadSeconds(head) < fetch; };
      if (std::ranges::any_of(candidates_.block(), is_light)) SearchWithinTeams(heads, fetch);
      return;
    }
    std::multimap<Score, std::vector<Piece>> ranked;
    for (std::vector<Piece>& assignment : NodeAssignments(heads)) {
      if (std::ranges::count(ranked | std::views::values, assignment) > 0) continue;
      const auto [packers, caps] = PackersOfTeams(assignment, 0);
      Score score = Add(packers, &Packer::SplitAndAssign, caps.least, /*whole_first=*/true);
      if (caps.most > caps.least)
        score =
            std::min(score, Add(packers, &Packer::SplitAndAssign, caps.most, /*whole_first=*/true));
      ranked.emplace(score, std::move(assignment));
    }
    if (model_.ranks() > kMostRanksForFullSearch) return;
    for (const auto& [score, assignment] : ranked | std::views::take(kSearchedAssignments))
      SearchWithinTeams(assignment, 0);
  }

 private:
  std::vector<std::vector<Piece>> NodeAssignments(const std::vector<Piece>& heads) const {
    const BlockLoad& block = candidates_.block();
    std::vector<double> slowdowns;
    slowdowns.reserve(teams_.size());
    for (const Team& team : teams_) slowdowns.push_back(1 / TotalSpeed(team.slowdowns));
    std::vector<std::vector<Piece>> assignments;
    for (const double crossing : {0.0, model_.CrossingSeconds(0) / slowdowns[0]}) {
      const Packer packer(model_, block, heads, slowdowns, crossing);
      const Caps caps = packer.UsefulCaps();
      for (int cap = caps.least; cap <= caps.most; ++cap) {
        assignments.push_back(packer.FillInTurn(cap));
        assignments.push_back(packer.SplitAndAssign(cap, /*whole_first=*/true));
      }
      if (crossing > 0) assignments.push_back(packer.AssignWhole());
    }
    if (model_.ranks() > kMostRanksForFullSearch) {
      std::map<double, std::vector<Piece>> ranked;
      for (std::vector<Piece>& assignment : assignments)
        ranked.emplace(RoughSeconds(assignment, slowdowns), std::move(assignment));
      assignments.clear();
      for (auto& [seconds, assignment] : ranked | std::views::take(kSearchedAssignments))
        assignments.push_back(std::move(assignment));
    }

    // Also try splitting the sparsest heads so that each node computes the queries of its tokens. A
    // causal mask then gives the nodes unequal work, so the other heads go to the less busy nodes.
    const std::vector<int> light = HeadsThatSendLessWithLocalQueries(model_, block);
    const int64_t stride = kernels::CeilDiv(std::ssize(light), kLocalHeadCounts);
    for (int64_t count = std::ssize(light); count > 0; count -= stride) {
      const auto local_heads = std::span(light).first(count);
      std::vector<Piece> others = heads;
      std::erase_if(others, [&](const Piece& piece) {
        return std::ranges::count(local_heads, piece.head) > 0;
      });
      const std::vector<Piece> local = CutByOwner(model_, block, local_heads);
      const Packer packer(model_, block, others, slowdowns, 0, local);
      for (std::vector<Piece> assignment :
           {packer.AssignWhole(), packer.FillInTurn(packer.UsefulCaps().most)}) {
        assignment.insert(assignment.end(), local.begin(), local.end());
        assignments.push_back(std::move(assignment));
      }
    }
    return assignments;
  }

  double RoughSeconds(const std::vector<Piece>& by_node,
                      const std::vector<double>& slowdowns) const {
    std::vector<double> compute(teams_.size());
    std::vector<double> crossing(teams_.size());
    for (const auto& [head, groups, node] : by_node) {
      const double share = static_cast<double>(groups.size()) / model_.groups().count();
      compute[node] += slowdowns[node] * model_.RangeSeconds(candidates_.block()[head], groups);
      crossing[node] += (1 + share) * model_.CrossingSeconds(node);
    }
    return std::ranges::max(compute) + std::ranges::max(crossing);
  }

  // Returns one Packer (see fill.h) for each team, and the maximum of their UsefulCaps. Each Packer
  // assigns its team's work to the team's ranks. In `by_team`, each Piece::bin is a team's index.
  std::pair<std::vector<Packer>, Caps> PackersOfTeams(const std::vector<Piece>& by_team,
                                                      double fetch_seconds) const {
    std::vector<std::vector<Piece>> pieces(teams_.size());
    for (const Piece& piece : by_team) pieces[piece.bin].push_back(piece);
    std::vector<Packer> packers;
    Caps highest = {0, 0};
    for (size_t team = 0; team < teams_.size(); ++team) {
      const Caps caps = packers
                            .emplace_back(model_, candidates_.block(), pieces[team],
                                          teams_[team].slowdowns, fetch_seconds)
                            .UsefulCaps();
      highest = {std::max(highest.least, caps.least), std::max(highest.most, caps.most)};
    }
    return {std::move(packers), highest};
  }

  void SearchWithinTeams(const std::vector<Piece>& by_team, double fetch_seconds) {
    const auto [packers, caps] = PackersOfTeams(by_team, fetch_seconds);
    for (int cap = caps.least; cap <= caps.most; ++cap) Add(packers, &Packer::FillInTurn, cap);
    std::optional<Score> previous;
    for (int cap = caps.least; cap <= caps.most + kExtraPieces; ++cap) {
      const Score score =
          std::min(Add(packers, &Packer::SplitAndAssign, cap, /*whole_first=*/true),
                   Add(packers, &Packer::SplitAndAssign, cap, /*whole_first=*/false));
      if (cap >= caps.most && previous && *previous <= score) break;
      previous = score;
    }
    Add(packers, &Packer::SpreadHeaviest);
    Add(packers, &Packer::AssignAndTrim);
  }

  Score Add(const std::vector<Packer>& packers, auto pack, auto... arguments) {
    const QueryGroups& groups = model_.groups();
    BlockLayout items;
    for (size_t team = 0; team < teams_.size(); ++team) {
      for (const auto& [head, range, bin] : (packers[team].*pack)(arguments...)) {
        items.push_back({head, teams_[team].ranks[bin], groups.FractionAt(range.begin),
                         groups.FractionAt(range.end)});
      }
    }
    std::ranges::sort(items, {},
                      [](const WorkItem& item) { return std::pair(item.head, item.begin); });
    const std::string description = Describe(items);
    return candidates_.Add(std::move(items), description);
  }

  Candidates& candidates_;
  const CostModel& model_;
  std::vector<Team> teams_;
};

}  // namespace

void SearchSplits(Candidates& candidates) { SplitSearch(candidates).Run(); }

}  // namespace dsv::layout
