#include "attention/sparsity/budgeting/allotment.h"

#include <algorithm>
#include <cmath>

namespace dsv::sparsity {
namespace {

double MeanLoss(std::span<const HeadBudget> budgets, std::span<const KeptCurve> curves) {
  double lost = 0;
  for (size_t head = 0; head < curves.size(); ++head) lost += 1 - budgets[head].Kept(curves[head]);
  return std::max(0.0, lost / static_cast<double>(curves.size()));
}

// Returns `budgets` with higher densities, if the extra keys cost little time. At a low density,
// most of a step's time lies outside attention, so a few more keys can remove much of the error at
// almost no cost. This function lengthens a step by at most 5%, in increments of 1%, while each
// increment removes over 7% of the remaining squared error in attention's output.
std::vector<HeadBudget> BuyCheapAccuracy(std::vector<HeadBudget> budgets,
                                         std::span<const KeptCurve> errors, SparseRange range,
                                         const Options& options, int64_t tokens) {
  double density = 0;
  for (const HeadBudget& budget : budgets) density += budget.density;
  density /= static_cast<double>(budgets.size());
  const double one_percent = RelativeStepTime(options, tokens, density) / 100;
  for (int percent = 1; percent <= 5; ++percent) {
    std::vector<HeadBudget> more = SpendBudget(errors, density + percent * one_percent, range);
    if (MeanLoss(more, errors) >= 0.93 * MeanLoss(budgets, errors)) break;
    budgets = std::move(more);
  }
  return budgets;
}

std::vector<HeadBudget> AllotByRule(const Options& options, std::span<const KeptCurve> masses,
                                    std::span<const KeptCurve> errors, const AllotmentGoal& goal) {
  const SparseRange range = {goal.geometry.LeastDensity(), options.dense_above};
  if (options.rule == BudgetRule::kMass) {
    return KeepMass(masses, std::lerp(1.0, options.mass, goal.ramp_progress), range);
  }
  if (options.rule == BudgetRule::kBudget) {
    const double density = std::pow(options.density, goal.ramp_progress);
    return SpendBudget(errors.empty() ? masses : errors, density, range);
  }
  if (errors.empty()) return std::vector<HeadBudget>(masses.size());
  std::vector<HeadBudget> budgets =
      KeepOnAverage(errors, 1 - std::pow(goal.ramp_progress * goal.tolerance, 2), range);
  if (options.rule == BudgetRule::kError) return budgets;
  return BuyCheapAccuracy(std::move(budgets), errors, range, options, goal.geometry.tokens);
}

}  // namespace

std::vector<HeadBudget> Allot(const Options& options, const HeadCurves& heads,
                              const AllotmentGoal& goal) {
  std::vector<size_t> seen;
  std::vector<KeptCurve> masses;
  std::vector<KeptCurve> errors;
  for (size_t head = 0; head < heads.profiles.size(); ++head) {
    if (!heads.profiles[head].seen) continue;
    seen.push_back(head);
    masses.push_back(heads.profiles[head].curve);
    if (!heads.errors.empty()) errors.push_back(heads.errors[head]);
  }
  std::vector<HeadBudget> budgets(heads.profiles.size());
  if (seen.empty()) {
    if (options.FollowsError()) return budgets;
    // Nothing has been measured, so every head gets the same density.
    const double share = options.rule == BudgetRule::kMass
                             ? std::lerp(1.0, options.mass, goal.ramp_progress)
                             : std::pow(options.density, goal.ramp_progress);
    return KeepMass(std::vector(budgets.size(), KeptCurve::Uniform()), share,
                    {goal.geometry.LeastDensity(), options.dense_above});
  }
  const std::vector<HeadBudget> allotted = AllotByRule(options, masses, errors, goal);
  for (size_t i = 0; i < seen.size(); ++i) {
    if (allotted[i].Kept(masses[i]) >= options.min_kept_mass) budgets[seen[i]] = allotted[i];
  }
  return budgets;
}

double ErrorLeft(std::span<const HeadBudget> budgets, const HeadCurves& heads) {
  if (heads.errors.empty()) return 0;
  // Heads that were never profiled are dense and have no error, so the mean leaves them out.
  const auto seen = std::ranges::count_if(heads.profiles, &HeadProfile::seen);
  return std::sqrt(MeanLoss(budgets, heads.errors) * static_cast<double>(budgets.size()) /
                   static_cast<double>(std::max<int64_t>(seen, 1)));
}

double RelativeStepTime(const Options& options, int64_t tokens, double density) {
  // Dense attention takes as long as the rest of a transformer block when the number of tokens is
  // about kTokensPerChannel times the model's width. kSelection is the time that selecting keys
  // takes, as a fraction of dense attention's time.
  constexpr double kTokensPerChannel = 8;
  constexpr double kSelection = 0.03;
  const auto width = static_cast<double>(options.heads * options.head_dim);
  return kTokensPerChannel * width / static_cast<double>(tokens) +
         std::min(1.0, kSelection + density);
}

}  // namespace dsv::sparsity
