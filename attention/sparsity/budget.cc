#include "attention/sparsity/budget.h"

#include <algorithm>
#include <optional>
#include <queue>

namespace dsv::sparsity {
namespace {

// Raising one head's density.
struct Raise {
  double mass_per_density = 0;
  size_t head = 0;
  HeadBudget to;

  // Ties go to the lower head.
  bool operator<(const Raise& other) const {
    return mass_per_density != other.mass_per_density ? mass_per_density < other.mass_per_density
                                                      : head > other.head;
  }
};

// It looks past the next point, since a curve need not be concave and going dense is a jump.
std::optional<Raise> BestRaise(size_t head, const MassCurve& curve, double from, double spare,
                               SparseRange range) {
  std::optional<Raise> best;
  const auto consider = [&](HeadBudget to) {
    if (to.density <= from) return;
    const double gain = (to.KeptMass(curve) - curve.At(from)) / (to.density - from);
    if (!best || gain > best->mass_per_density) best = Raise{gain, head, to};
  };
  const double most = std::min(range.most, from + spare);
  for (int point = 0; point < MassCurve::kPoints; ++point) {
    const double density = MassCurve::PointDensity(point);
    consider({.density = std::min(density, most), .dense = false});
    if (density >= most) break;
  }
  if (range.most < 1 && 1 - from <= spare) consider({});
  return best;
}

}  // namespace

std::vector<HeadBudget> SpendBudget(std::span<const MassCurve> curves, double mean_density,
                                    SparseRange range) {
  if (range.least > range.most || (mean_density >= 1 && range.most < 1)) {
    return std::vector<HeadBudget>(curves.size());
  }
  std::vector<HeadBudget> budgets(curves.size(), {.density = range.least, .dense = false});
  double spare = (mean_density - range.least) * static_cast<double>(curves.size());

  std::priority_queue<Raise> raises;
  const auto offer = [&](size_t head) {
    if (const auto raise = BestRaise(head, curves[head], budgets[head].density, spare, range)) {
      raises.push(*raise);
    }
  };
  for (size_t head = 0; head < curves.size(); ++head) offer(head);

  constexpr double kRounding = 1e-12;
  while (!raises.empty() && spare > kRounding) {
    const Raise raise = raises.top();
    raises.pop();
    const double cost = raise.to.density - budgets[raise.head].density;
    if (cost <= spare + kRounding) {
      budgets[raise.head] = raise.to;
      spare -= cost;
    }
    offer(raise.head);
  }
  return budgets;
}

std::vector<HeadBudget> KeepMass(std::span<const MassCurve> curves, double mass,
                                 SparseRange range) {
  std::vector<HeadBudget> budgets(curves.size());
  for (size_t head = 0; head < curves.size(); ++head) {
    const double density = std::max(range.least, curves[head].DensityFor(mass));
    if (density <= range.most) budgets[head] = {.density = density, .dense = false};
  }
  return budgets;
}

}  // namespace dsv::sparsity
