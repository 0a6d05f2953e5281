#include "attention/layout/split_search.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace dsv::layout {
namespace {

// The deadline is bisected until it is known this closely.
constexpr double kPrecision = 5e-4;

// The groups of a head that no rank has taken yet; they end where the clip does.
struct Remainder {
  int head = 0;
  int64_t groups = 0;
  double group_weight = 0;
  double part_weight = 0;  // Paid by each rank that takes some of the groups.
  double weight = 0;
};

bool Lighter(const Remainder& a, const Remainder& b) { return a.weight < b.weight; }

double TotalSpeed(const CostModel& model) {
  double speed = 0;
  for (int rank = 0; rank < model.ranks(); ++rank) speed += 1 / model.slowdown(rank);
  return speed;
}

// The start of the lightest run of `count` remainders that fills `room`, or else of the heaviest.
// All but the last of that run then fit whole, so a rank splits at most one head.
int FirstRunThatFills(const std::vector<Remainder>& sorted, int count, double room) {
  double weight = 0;
  for (int i = 0; i < count; ++i) weight += sorted[i].weight;
  int first = 0;
  for (; weight < room && first + count < std::ssize(sorted); ++first) {
    weight += sorted[first + count].weight - sorted[first].weight;
  }
  return first;
}

int64_t GroupsThatFit(const Remainder& remainder, double room) {
  if (remainder.weight <= room) return remainder.groups;
  if (remainder.part_weight >= room) return 0;
  return static_cast<int64_t>(std::min<double>(
      (room - remainder.part_weight) / remainder.group_weight, remainder.groups - 1));
}

// Fills each rank in turn up to `deadline`. Empty if work is left over.
std::optional<BlockLayout> Fill(const CostModel& model, std::vector<Remainder> sorted,
                                int max_heads, double deadline) {
  const auto groups = static_cast<double>(model.groups());
  BlockLayout items;
  items.reserve(model.ranks() + sorted.size());
  for (int rank = 0; rank < model.ranks() && !sorted.empty(); ++rank) {
    double room = deadline / model.slowdown(rank);
    const int count = std::min<int>(max_heads, sorted.size());
    auto next = sorted.begin() + FirstRunThatFills(sorted, count, room);
    for (int i = 0; i < count; ++i) {
      const int64_t taken = GroupsThatFit(*next, room);
      if (taken == 0) break;
      const double begin = groups - next->groups;
      items.push_back({.head = next->head,
                       .rank = rank,
                       .begin = begin / groups,
                       .end = (begin + taken) / groups});
      Remainder rest = *next;
      room -= rest.weight;
      next = sorted.erase(next);
      if (taken < rest.groups) {
        rest.groups -= taken;
        rest.weight = rest.part_weight + rest.groups * rest.group_weight;
        sorted.insert(std::ranges::upper_bound(sorted, rest, Lighter), rest);
        break;
      }
    }
  }
  if (!sorted.empty()) return std::nullopt;
  return items;
}

// The fill with the earliest deadline that bisection finds.
BlockLayout TightestFill(const CostModel& model, const std::vector<Remainder>& sorted,
                         int max_heads) {
  double total_weight = 0;
  for (const Remainder& remainder : sorted) total_weight += remainder.weight;
  double missed = total_weight / TotalSpeed(model);
  // Rounding must not cost a rank its last group when the work divides exactly.
  double met = missed * (1 + 1e-9);
  std::optional<BlockLayout> best = Fill(model, sorted, max_heads, met);
  for (double slack = 1.0 / 64; !best; slack *= 2) {
    missed = met;
    met *= 1 + slack;
    best = Fill(model, sorted, max_heads, met);
  }
  while (met > missed * (1 + kPrecision)) {
    const double middle = (missed + met) / 2;
    std::optional<BlockLayout> items = Fill(model, sorted, max_heads, middle);
    (items ? met : missed) = middle;
    if (items) best = std::move(items);
  }
  std::ranges::stable_sort(*best, {}, &WorkItem::head);
  return *std::move(best);
}

std::string Describe(const BlockLayout& items) {
  const auto split = std::ranges::count_if(
      items, [](const WorkItem& item) { return item.begin == 0 && item.end < 1; });
  if (split == 0) return "whole heads";
  return std::to_string(split) + (split == 1 ? " head" : " heads") + " split by queries";
}

}  // namespace

void SearchSplits(Candidates& candidates) {
  const CostModel& model = candidates.model();
  const int heads = static_cast<int>(candidates.block().size());
  // A fast rank among slow ones needs room for more than an even share of the heads.
  double top_speed = 0;
  for (int rank = 0; rank < model.ranks(); ++rank) {
    top_speed = std::max(top_speed, 1 / model.slowdown(rank));
  }
  const int least = (heads + model.ranks() - 1) / model.ranks();
  const int most = static_cast<int>(std::ceil((heads - 1) * top_speed / TotalSpeed(model))) + 1;

  // Where links are slow, a light head's many queries cost more to move than to compute.
  for (const double traffic_seconds : {0.0, model.FetchSeconds(0)}) {
    std::vector<Remainder> sorted;
    for (int head = 0; head < heads; ++head) {
      const HeadLoad& sparsity = candidates.block()[head];
      const PartCost part = model.PartOf(sparsity);
      sorted.push_back({.head = head,
                        .groups = model.groups(),
                        .group_weight = (part.scaled_seconds + traffic_seconds) / model.groups(),
                        .part_weight = part.fixed_seconds,
                        .weight = model.HeadSeconds(sparsity) + traffic_seconds});
    }
    std::ranges::stable_sort(sorted, Lighter);
    for (int max_heads = least; max_heads <= most; ++max_heads) {
      BlockLayout items = TightestFill(model, sorted, max_heads);
      const std::string description = Describe(items);
      candidates.Enter(std::move(items), description);
    }
  }
}

}  // namespace dsv::layout
