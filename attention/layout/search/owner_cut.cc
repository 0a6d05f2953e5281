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
    // Every node fetches its selected keys, whereas a whole head moves two things to one node: its
    // queries and its keys.
    if (nodes * traffic(head) < 2) heads.push_back(head);
  }
  std::ranges::stable_sort(heads, {}, traffic);
  return heads;
}

std::vector<Share> CutByOwner(const CostModel& model, const BlockLoad& block,
                              std::span<const int> heads) {
  const int nodes = model.nodes().nodes();
  // Both nodes would need all of a cell that is cut, so each cut moves to a cell's edge. It picks
  // the edge that keeps the nodes' loads more even.
  const int64_t cell = model.cell_groups() * nodes <= model.groups() ? model.cell_groups() : 1;
  // The work that has moved to each node from the next one.
  std::vector<double> moved_seconds(nodes);
  std::vector<Share> shares;
  for (const int head : heads | std::views::reverse) {
    const double group_seconds = model.PartOf(block[head]).scaled_seconds / model.groups();
    int64_t begin = 0;
    for (int node = 0; node < nodes; ++node) {
      const int64_t held =
          ShardGroups(model.nodes().Members(node).back(), model.ranks(), model.groups()).end;
      const auto moved = [&](int64_t end) {
        return moved_seconds[node] + (end - held) * group_seconds;
      };
      const int64_t below = std::max(begin, held / cell * cell);
      const int64_t above = std::min(model.groups(), kernels::CeilDiv(held, cell) * cell);
      const bool early = held < model.groups() && std::abs(moved(below)) < std::abs(moved(above));
      const int64_t end = early ? below : above;
      moved_seconds[node] = moved(end);
      if (end > begin) shares.push_back({head, {std::exchange(begin, end), end}, node});
    }
  }
  return shares;
}

}  // namespace dsv::layout
