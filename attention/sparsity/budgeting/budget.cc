#include "attention/sparsity/budgeting/budget.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <queue>

namespace dsv::sparsity {
namespace {

// A raise is a possible increase in one head's density. A raise's gain is the increase in the
// head's score (see budget.h), and its cost is the added density.
struct Raise {
  double gain_per_density = 0;
  size_t head = 0;
  HeadBudget to;

  // In a tie, the head with the lower index is raised first.
  bool operator<(const Raise& other) const {
    return gain_per_density != other.gain_per_density ? gain_per_density < other.gain_per_density
                                                      : head > other.head;
  }
};

// Returns the raise from density `from` with the highest gain for its cost, among the raises that
// cost at most `spare`. Every higher density is tried, because a curve need not be concave, and
// because a head jumps from `range.most` straight to dense attention.
std::optional<Raise> BestRaise(size_t head, const KeptCurve& curve, double from, double spare,
                               SparseRange range) {
  std::optional<Raise> best;
  const double kept_before = curve.At(from);
  const auto consider = [&](HeadBudget to, double kept) {
    if (to.density <= from) return;
    const double gain = (kept - kept_before) / (to.density - from);
    if (!best || gain > best->gain_per_density) best = Raise{gain, head, to};
  };
  const double most = std::min(range.most, from + spare);
  for (int point = 0; point < KeptCurve::kPoints; ++point) {
    const double density = KeptCurve::PointDensity(point);
    consider({.density = std::min(density, most), .dense = false},
             density <= most ? curve.kept[point] : curve.At(most));
    if (density >= most) break;
  }
  if (range.most < 1 && 1 - from <= spare) consider({}, 1);
  return best;
}

// Starts every head at density `range.least` and repeatedly applies the best raise, until the added
// density totals `spare` or the sum of the heads' scores reaches `wanted`.
std::vector<HeadBudget> RaiseGreedily(std::span<const KeptCurve> curves, SparseRange range,
                                      double spare, double wanted) {
  std::vector<HeadBudget> budgets(curves.size(), {.density = range.least, .dense = false});
  std::priority_queue<Raise> raises;
  const auto offer = [&](size_t head) {
    if (const auto raise = BestRaise(head, curves[head], budgets[head].density, spare, range)) {
      raises.push(*raise);
    }
  };
  for (size_t head = 0; head < curves.size(); ++head) {
    wanted -= curves[head].At(range.least);
    offer(head);
  }

  constexpr double kRounding = 1e-12;
  while (!raises.empty() && spare > kRounding && wanted > kRounding) {
    Raise raise = raises.top();
    raises.pop();
    const KeptCurve& curve = curves[raise.head];
    HeadBudget& budget = budgets[raise.head];
    if (const double enough = budget.Kept(curve) + wanted; raise.to.Kept(curve) > enough) {
      const double density = curve.DensityFor(enough);
      if (density > budget.density && density <= range.most) raise.to = {density, false};
    }
    const double cost = raise.to.density - budget.density;
    if (cost <= spare + kRounding) {
      spare -= cost;
      wanted -= raise.to.Kept(curve) - budget.Kept(curve);
      budget = raise.to;
    }
    offer(raise.head);
  }
  return budgets;
}

}  // namespace

std::vector<HeadBudget> SpendBudget(std::span<const KeptCurve> curves, double mean_density,
                                    SparseRange range) {
  if (range.least > range.most || (mean_density >= 1 && range.most < 1)) {
    return std::vector<HeadBudget>(curves.size());
  }
  const auto heads = static_cast<double>(curves.size());
  return RaiseGreedily(curves, range, (mean_density - range.least) * heads, INFINITY);
}

std::vector<HeadBudget> KeepOnAverage(std::span<const KeptCurve> curves, double mean_kept,
                                      SparseRange range) {
  if (range.least > range.most) return std::vector<HeadBudget>(curves.size());
  return RaiseGreedily(curves, range, INFINITY, mean_kept * static_cast<double>(curves.size()));
}

std::vector<HeadBudget> KeepMass(std::span<const KeptCurve> curves, double mass,
                                 SparseRange range) {
  std::vector<HeadBudget> budgets(curves.size());
  for (size_t head = 0; head < curves.size(); ++head) {
    const double density = std::max(range.least, curves[head].DensityFor(mass));
    if (density <= range.most) budgets[head] = {.density = density, .dense = false};
  }
  return budgets;
}

}  // namespace dsv::sparsity
