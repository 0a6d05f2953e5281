#include "attention/layout/search/hybrid_search.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <utility>

namespace dsv::layout {
namespace {

// The search tries every assignment of heads to columns if (number of assignments) * heads * ranks
// is at most this limit. Trying every assignment then takes about a millisecond.
constexpr double kExhaustiveLimit = 1e5;
// With more ranks than this, running the cost model on every grid takes too long. The cost model
// then scores only the kShortlisted layouts that a rough estimate ranks best.
constexpr int kMostRanksForEveryGrid = 16;
constexpr size_t kShortlisted = 2;

// Assigns heads to columns so that the slowest column finishes as early as possible. A column's
// time is the sum of its heads' costs (their weights), multiplied by the column's entry in `paces`.
class ColumnPacker {
 public:
  ColumnPacker(const std::vector<double>& weights, const std::vector<double>& paces)
      : weights_(weights), paces_(paces), loads_(paces.size()), column_of_(weights.size()) {}

  std::vector<int> Run() {
    PlaceHeaviestFirst();
    for (int round = 0; round < 2 * heads() && RelieveSlowest(); ++round) {
    }
    return column_of_;
  }

 private:
  int heads() const { return static_cast<int>(weights_.size()); }
  int columns() const { return static_cast<int>(paces_.size()); }
  double Finish(int column, double added) const {
    return (loads_[column] + added) * paces_[column];
  }

  int SoonestColumn(double added) const {
    int best = 0;
    for (int column = 1; column < columns(); ++column) {
      if (Finish(column, added) < Finish(best, added)) best = column;
    }
    return best;
  }

  void PlaceHeaviestFirst() {
    std::vector<int> order(heads());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return weights_[a] > weights_[b]; });
    for (const int head : order) {
      column_of_[head] = SoonestColumn(weights_[head]);
      loads_[column_of_[head]] += weights_[head];
    }
  }

  void Move(int head, int column) {
    loads_[column_of_[head]] -= weights_[head];
    loads_[column] += weights_[head];
    column_of_[head] = column;
  }

  // Makes the move or swap of one head of the slowest column that shortens that column's time most
  // without making another column as slow. Returns false if no move or swap helps.
  bool RelieveSlowest() {
    int slowest = 0;
    for (int column = 1; column < columns(); ++column) {
      if (Finish(column, 0) > Finish(slowest, 0)) slowest = column;
    }
    struct Change {
      int head = -1;
      int column = -1;
      int partner = -1;
    } best;
    double best_finish = Finish(slowest, 0) * (1 - 1e-9);
    const auto consider = [&](Change change, double weight) {
      const double finish = std::max(Finish(slowest, -weight), Finish(change.column, weight));
      if (change.column == slowest || finish >= best_finish) return;
      best = change;
      best_finish = finish;
    };
    for (int head = 0; head < heads(); ++head) {
      if (column_of_[head] != slowest) continue;
      consider({head, SoonestColumn(weights_[head])}, weights_[head]);
      for (int partner = 0; partner < heads(); ++partner) {
        consider({head, column_of_[partner], partner}, weights_[head] - weights_[partner]);
      }
    }
    if (best.head < 0) return false;
    Move(best.head, best.column);
    if (best.partner >= 0) Move(best.partner, slowest);
    return true;
  }

  const std::vector<double>& weights_;
  const std::vector<double>& paces_;
  std::vector<double> loads_;
  std::vector<int> column_of_;
};

std::string Describe(const Grid& grid) {
  if (grid.rows == 1) return "whole heads";
  if (grid.columns == 1) return "sequence-wise";
  return "hybrid of " + std::to_string(grid.columns) + " head-wise by " +
         std::to_string(grid.rows) + " sequence-wise, " +
         (grid.heads_inside ? "heads" : "sequence") + " inside";
}

// One assignment of heads to a grid's columns, with a lower bound and an estimate for its time.
struct Assignment {
  Grid grid;
  std::vector<int> column_of;
  double least_seconds = 0;
  double rough_seconds = 0;
};

class GridSearch {
 public:
  GridSearch(const Grid& grid, Candidates& candidates)
      : grid_(grid),
        candidates_(candidates),
        paces_(grid.columns),
        busiest_(grid.columns),
        on_node_(grid.columns),
        crossing_queries_(grid.columns) {
    const CostModel& model = candidates.model();
    for (int row = 0; row < grid.rows; ++row) {
      const GroupRange range = model.groups().Of(
          {.begin = ShardFraction(row, grid.rows), .end = ShardFraction(row + 1, grid.rows)});
      const double share = model.groups().ShareOf(range);
      if (share > widest_share_) {
        widest_share_ = share;
        widest_row_ = row;
        widest_range_ = range;
      }
      for (int column = 0; column < grid.columns; ++column) {
        const double slowdown = model.slowdown(grid.RankAt(row, column));
        if (share * slowdown <= paces_[column]) continue;
        paces_[column] = share * slowdown;
        busiest_[column] = {range, slowdown};
      }
    }
    for (int column = 0; column < grid.columns; ++column) {
      on_node_[column] = model.nodes().NodeOf(grid.RankAt(widest_row_, column)) == node();
    }
    for (const int rank : model.nodes().Members(node())) {
      const int row = grid.heads_inside ? rank / grid.columns : rank % grid.rows;
      const int column = grid.heads_inside ? rank % grid.columns : rank / grid.rows;
      const auto is_here = [&](int holder) { return model.nodes().NodeOf(holder) == node(); };
      if (!is_here(row * grid.columns) || !is_here((row + 1) * grid.columns - 1)) {
        crossing_queries_[column] += 1.0 / grid.rows;
      }
    }
    // A rank fetches only the keys that the attention mask lets its queries see. When several query
    // heads share a key head, the rank fetches that key head only once.
    const TokenRange queries = model.groups().Tokens(widest_range_);
    const double fetched =
        static_cast<double>(CountTokens(model.groups().VisibleFrom({&queries, 1}))) /
        model.groups().tokens() / model.shape().heads_per_key;
    for (const HeadLoad& head : candidates.block()) {
      key_traffic_.push_back(fetched * std::min(1.0, model.SelectiveTraffic(head, widest_share_)));
    }
  }

  // Appends up to two assignments of heads to columns. The first balances the columns' compute
  // time, and the second balances compute time plus transfer time.
  void AppendAssignments(std::vector<Assignment>& assignments) const {
    const auto add = [&](const std::vector<int>& column_of) {
      const Times times = TimesOf(column_of);
      assignments.push_back(
          {grid_, column_of, times.least(), times.compute + times.keys + times.queries});
    };
    std::vector<double> weights;
    for (const HeadLoad& head : candidates_.block()) {
      weights.push_back(candidates_.model().RangeSeconds(head, widest_range_) / widest_share_);
    }
    const std::vector<int> by_compute = ColumnPacker(weights, paces_).Run();
    add(by_compute);

    // Balancing only compute can put many cheap heads, and so many transfers, in one column.
    const double fetch_seconds =
        candidates_.model().FetchSeconds(0) + candidates_.model().CrossingSeconds(0);
    for (size_t head = 0; head < weights.size(); ++head) {
      weights[head] += fetch_seconds * (1 + key_traffic_[head] / widest_share_);
    }
    const std::vector<int> with_traffic = ColumnPacker(weights, paces_).Run();
    if (with_traffic != by_compute) add(with_traffic);
  }

  void AddAllIfFew() {
    const auto heads = static_cast<double>(key_traffic_.size());
    if (std::pow(grid_.columns, heads) * heads * candidates_.model().ranks() <= kExhaustiveLimit) {
      std::vector<int> none_placed;
      AddEveryCompletion(none_placed);
    }
  }

 private:
  struct Times {
    double compute = 0;
    double keys = 0;
    double queries = 0;  // A rough time for sending queries between nodes.

    // Returns a lower bound on the time of any layout that puts the counted heads in the same
    // columns. With an attention mask the bound is approximate, because ranks then differ in how
    // many of the keys that they need are already local.
    double least() const { return std::max(compute, keys); }
  };

  // Returns the node whose traffic TimesOf counts. The other nodes are assumed to be similar.
  int node() const { return candidates_.model().nodes().NodeOf(grid_.RankAt(widest_row_, 0)); }

  // Estimates compute and transfer times for the first heads, whose columns `column_of` lists.
  Times TimesOf(const std::vector<int>& column_of) const {
    std::vector<double> compute(grid_.columns);
    std::vector<double> traffic(grid_.columns);
    const double crossing = candidates_.model().CrossingSeconds(node());
    Times times;
    for (size_t head = 0; head < column_of.size(); ++head) {
      const int column = column_of[head];
      const auto [range, slowdown] = busiest_[column];
      compute[column] +=
          slowdown * candidates_.model().RangeSeconds(candidates_.block()[head], range);
      traffic[column] +=
          key_traffic_[head] * candidates_.model().FetchSeconds(grid_.RankAt(widest_row_, column));
      if (on_node_[column]) times.keys += key_traffic_[head] * crossing;
      times.queries += crossing_queries_[column] * crossing;
    }
    times.compute = std::ranges::max(compute);
    times.keys += std::ranges::max(traffic);
    return times;
  }

  void Add(const std::vector<int>& column_of) {
    if (!candidates_.CouldBeBest(TimesOf(column_of).least())) return;
    candidates_.Add(HybridLayout(grid_, column_of), Describe(grid_));
  }

  void AddEveryCompletion(std::vector<int>& column_of) {
    if (column_of.size() == key_traffic_.size()) return Add(column_of);
    if (!candidates_.CouldBeBest(TimesOf(column_of).least())) return;
    for (int column = 0; column < grid_.columns; ++column) {
      column_of.push_back(column);
      AddEveryCompletion(column_of);
      column_of.pop_back();
    }
  }

  Grid grid_;
  Candidates& candidates_;
  // A rank's pace is its fraction of a head's work times its slowdown. For each column, `paces_`
  // holds the highest pace, and `busiest_` holds the query groups and slowdown of the rank with
  // that pace.
  std::vector<double> paces_;
  std::vector<std::pair<GroupRange, double>> busiest_;
  std::vector<bool> on_node_;  // Whether each column's rank in `widest_row_` is on node().
  // The fraction of each column's queries that node() fetches from other nodes.
  std::vector<double> crossing_queries_;
  // The fraction of each head's keys that a rank fetches.
  std::vector<double> key_traffic_;
  // The grid row with the most work, that row's query groups, and its fraction of the work.
  int widest_row_ = 0;
  GroupRange widest_range_;
  double widest_share_ = 0;
};

}  // namespace

BlockLayout HybridLayout(const Grid& grid, const std::vector<int>& column_of_head) {
  BlockLayout items;
  items.reserve(column_of_head.size() * grid.rows);
  for (int head = 0; head < std::ssize(column_of_head); ++head) {
    for (int row = 0; row < grid.rows; ++row) {
      items.push_back({.head = head,
                       .rank = grid.RankAt(row, column_of_head[head]),
                       .begin = ShardFraction(row, grid.rows),
                       .end = ShardFraction(row + 1, grid.rows)});
    }
  }
  return items;
}

void SearchHybrids(Candidates& candidates) {
  const int ranks = candidates.model().ranks();
  std::vector<Grid> grids;
  for (int rows = 1; rows <= ranks; ++rows) {
    if (ranks % rows != 0) continue;
    grids.push_back({ranks / rows, rows, /*heads_inside=*/true});
    if (rows > 1 && rows < ranks) grids.push_back({ranks / rows, rows, /*heads_inside=*/false});
  }
  std::vector<Assignment> assignments;
  for (const Grid& grid : grids) GridSearch(grid, candidates).AppendAssignments(assignments);
  const bool few = ranks <= kMostRanksForEveryGrid;
  if (!few) {
    std::ranges::stable_sort(assignments, {}, &Assignment::rough_seconds);
    assignments.resize(std::min(assignments.size(), kShortlisted));
  }
  for (const Assignment& each : assignments) {
    if (!candidates.CouldBeBest(each.least_seconds)) continue;
    candidates.Add(HybridLayout(each.grid, each.column_of), Describe(each.grid));
  }
  // Training starts with UlyssesLayout, so the search must never return a slower layout.
  candidates.Add(UlyssesLayout(static_cast<int>(candidates.block().size()), ranks), "whole heads");
  if (!few) return;
  for (const Grid& grid : grids) GridSearch(grid, candidates).AddAllIfFew();
}

}  // namespace dsv::layout
