#include "attention/layout/search/owner_cut.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace dsv::layout {

std::vector<int> HeadsThatSendLessWithLocalQueries(const CostModel& model, const BlockLoad& block) {
  const int nodes = model.nodes().nodes();
  const auto node_of = [&](int rank) { return model.nodes().NodeOf(rank); };
  if (!std::ranges::is_sorted(std::views::iota(0, model.ranks()), {}, node_of)) return {};

  const auto traffic = [&](int head) { return model.SelectiveTraffic(block[head], 1.0 / nodes); };
  std::vector<int> heads;
  for (int head = 0; head < std::ssize(block); ++head) {
    // `traffic` is in units of all of a head's keys. For a split head, each node fetches
    // `traffic(head)`. For an unsplit head, one node fetches all keys and all queries, or 2 units.
    if (nodes * traffic(head) < 2) heads.push_back(head);
  }
  std::ranges::stable_sort(heads, {}, traffic);
  return heads;
}

std::vector<Piece> CutByOwner(const CostModel& model, const BlockLoad& block,
                              std::span<const int> heads) {
  const int nodes = model.nodes().nodes();
  const QueryGroups& groups = model.groups();
  // A cell is a range of tokens that are sorted together (see QueryGroups::WholeCells). A split
  // inside a cell would make two nodes fetch all the cell's queries, so each split moves to
  // whichever edge of the cell balances the nodes' compute better.
  const bool by_cells =
      model.shape().groups_by_content && kernels::kCell * nodes <= groups.tokens();
  // The compute time that each node took over from the next node as splits moved to cell edges.
  std::vector<double> moved_seconds(nodes);
  std::vector<Piece> pieces;
  for (const int head : heads | std::views::reverse) {
    const double head_seconds = model.HeadSeconds(block[head]);
    int64_t begin = 0;
    for (int node = 0; node < nodes; ++node) {
      const int64_t border = ShardTokens(model.nodes().Members(node).back(), model.ranks(),
                                         groups.tokens(), model.shape().group_size)
                                 .end;
      const TokenRange at_border = {border, border};
      const TokenRange edges = by_cells ? groups.WholeCells(at_border) : at_border;
      const auto moved = [&](int64_t end) {
        return moved_seconds[node] +
               groups.ShareOf({groups.GroupsBefore(border), end}) * head_seconds;
      };
      const int64_t below = std::max(begin, groups.GroupsBefore(edges.begin));
      const int64_t above = groups.GroupsBefore(edges.end);
      const int64_t end = std::abs(moved(below)) < std::abs(moved(above)) ? below : above;
      moved_seconds[node] = moved(end);
      if (end > begin) pieces.push_back({head, {std::exchange(begin, end), end}, node});
    }
  }
  return pieces;
}

}  // namespace dsv::layout
