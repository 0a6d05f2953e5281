#include "attention/layout/measurements.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace dsv::layout {
namespace {

using Steps = std::vector<const StepRecord*>;

// The least number of timed steps that is needed to measure the speed of a layout or a rank.
constexpr int kStepsToMeasure = 5;
// The ranks' slowdowns are estimated from at most this number of the newest steps.
constexpr size_t kSlowdownSteps = 12;
// A rank's measured time matches its predicted time if the two differ by at most this factor.
constexpr double kSlowdownTolerance = 1.1;
// Slowdowns are capped so that a very slow rank still gets enough work to reveal a recovery.
constexpr double kMaxSlowdown = 8;
// A rank is too lightly loaded to time if its predicted time is below this fraction of the mean.
constexpr double kLeastLoad = 0.05;

// Returns the lower of the middle two values if the number of values is even.
double Median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

bool HasTimes(const StepRecord& step, size_t ranks) {
  const std::vector<double>& seconds = step.rank_seconds;
  return seconds.size() % ranks == 0 &&
         std::ranges::all_of(seconds, [](double s) { return s >= 0 && std::isfinite(s); }) &&
         std::ranges::any_of(seconds, [](double s) { return s > 0; });
}

// Returns the steps that ran under layout `version`, have the same `sparse` flag and about the same
// density as `like`, and have a valid time for every rank.
Steps ComparableSteps(std::span<const StepRecord> steps, int64_t version, const StepRecord& like,
                      size_t ranks) {
  constexpr double kDensityTolerance = 0.1;
  Steps comparable;
  for (const StepRecord& step : steps) {
    if (step.layout_version == version && step.sparse == like.sparse &&
        std::abs(step.density - like.density) <= kDensityTolerance * like.density &&
        HasTimes(step, ranks)) {
      comparable.push_back(&step);
    }
  }
  return comparable;
}

bool DidTheSameWork(const StepRecord& earlier, const StepRecord& later) {
  constexpr double kDensityTolerance = 0.03;
  return earlier.tokens == later.tokens &&
         std::abs(earlier.density - later.density) <= kDensityTolerance * later.density;
}

// Returns the version of the layout that ran just before `version`, if `steps` go back that far.
std::optional<int64_t> VersionBefore(std::span<const StepRecord> steps, int64_t version) {
  const auto first = std::ranges::find(steps, version, &StepRecord::layout_version);
  if (first == steps.begin() || first == steps.end()) return std::nullopt;
  return std::prev(first)->layout_version;
}

std::optional<MeasuredCost> MeasureCost(const Steps& steps, int ranks) {
  if (std::ssize(steps) < kStepsToMeasure) return std::nullopt;
  std::vector<std::vector<double>> by_position(ranks, std::vector<double>(steps.size()));
  std::vector<double> step_seconds;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (size_t rank = 0; rank < steps[i]->rank_seconds.size(); ++rank) {
      double& slowest = by_position[rank % ranks][i];
      slowest = std::max(slowest, steps[i]->rank_seconds[rank]);
    }
    step_seconds.push_back(steps[i]->seconds);
  }
  MeasuredCost cost = {.rank_seconds = std::vector<double>(ranks),
                       .step_seconds = Median(step_seconds)};
  std::ranges::transform(by_position, cost.rank_seconds.begin(), Median);
  return cost;
}

// Returns [ranks, steps]: measured time / predicted time, divided by the median of that ratio in
// the rank's context-parallel group. A rank with too little work (kLeastLoad) gets an empty list.
std::vector<std::vector<double>> RelativeErrors(const std::vector<double>& predicted,
                                                const Steps& steps) {
  const size_t ranks = predicted.size();
  const double least_seconds = kLeastLoad * std::reduce(predicted.begin(), predicted.end()) / ranks;
  std::vector<std::vector<double>> errors;
  for (const StepRecord* step : steps) {
    const std::vector<double>& measured = step->rank_seconds;
    errors.resize(std::max(errors.size(), measured.size()));
    for (size_t first = 0; first < measured.size(); first += ranks) {
      std::vector<size_t> judged;
      std::vector<double> ratios;
      for (size_t position = 0; position < ranks; ++position) {
        if (predicted[position] < least_seconds || measured[first + position] == 0) continue;
        judged.push_back(first + position);
        ratios.push_back(measured[first + position] / predicted[position]);
      }
      if (judged.empty()) continue;
      const double typical = Median(ratios);
      for (size_t i = 0; i < judged.size(); ++i) errors[judged[i]].push_back(ratios[i] / typical);
    }
  }
  return errors;
}

// Returns the factor by which to multiply a rank's slowdown, given its list from RelativeErrors.
double Correction(const std::vector<double>& errors) {
  if (std::ssize(errors) < kStepsToMeasure) return 1;
  const auto slow = std::ranges::count_if(errors, [](double e) { return e > kSlowdownTolerance; });
  const auto fast =
      std::ranges::count_if(errors, [](double e) { return e < 1 / kSlowdownTolerance; });
  const bool consistent = 5 * std::max(slow, fast) >= 4 * std::ssize(errors);
  return consistent ? Median(errors) : 1;
}

}  // namespace

std::optional<MeasuredChange> MeasureChange(std::span<const StepRecord> steps, int64_t version,
                                            int ranks) {
  if (steps.empty()) return std::nullopt;
  // Only steps at about the latest density are compared, because density also changes step times.
  const auto measure = [&](int64_t layout_version) {
    return MeasureCost(ComparableSteps(steps, layout_version, steps.back(), ranks), ranks);
  };
  std::optional<MeasuredCost> after = measure(version);
  if (!after) return std::nullopt;
  const std::optional<int64_t> earlier = VersionBefore(steps, version);
  return MeasuredChange{earlier ? measure(*earlier) : std::nullopt, *std::move(after)};
}

std::optional<double> MeasuredSlowdown(std::span<const StepRecord> steps, int64_t version) {
  constexpr double kLeastSlowdown = 1.03;
  const std::optional<int64_t> earlier = VersionBefore(steps, version);
  std::vector<double> ratios;
  std::vector<bool> compared_before(steps.size());
  int compared_after = 0;
  for (const StepRecord& after : steps) {
    if (after.layout_version != version) continue;
    const size_t earlier_ratios = ratios.size();
    for (size_t i = 0; i < steps.size(); ++i) {
      const StepRecord& before = steps[i];
      if (before.layout_version != earlier || !DidTheSameWork(before, after) ||
          !(before.seconds > 0 && after.seconds > 0)) {
        continue;
      }
      ratios.push_back(after.seconds / before.seconds);
      compared_before[i] = true;
    }
    compared_after += ratios.size() > earlier_ratios;
  }
  if (compared_after < kStepsToMeasure ||
      std::ranges::count(compared_before, true) < kStepsToMeasure) {
    return std::nullopt;
  }
  // The new layout must be slower in at least 90% of the compared pairs of steps.
  std::ranges::sort(ratios);
  const double median = ratios[ratios.size() / 2];
  if (ratios[ratios.size() / 10] <= 1 || median < kLeastSlowdown) return std::nullopt;
  return median;
}

std::optional<double> MeasureNoise(std::span<const StepRecord> steps) {
  std::vector<double> differences;
  for (auto later = steps.rbegin(); later != steps.rend(); ++later) {
    const auto earlier = std::find_if(later + 1, steps.rend(), [&](const StepRecord& step) {
      return step.layout_version == later->layout_version && DidTheSameWork(step, *later);
    });
    if (earlier == steps.rend() || !HasTimes(*earlier, 1) || !HasTimes(*later, 1)) continue;
    const auto [faster, slower] = std::minmax(
        {std::ranges::max(earlier->rank_seconds), std::ranges::max(later->rank_seconds)});
    differences.push_back(1 - faster / slower);
  }
  if (std::ssize(differences) < kStepsToMeasure) return std::nullopt;
  return Median(std::move(differences));
}

std::vector<double> CorrectSlowdowns(const std::vector<double>& slowdowns,
                                     const StepRecord& expected,
                                     std::span<const StepRecord> steps) {
  Steps newest = ComparableSteps(steps, expected.layout_version, expected, slowdowns.size());
  newest.erase(newest.begin(), newest.end() - std::min(newest.size(), kSlowdownSteps));
  const std::vector<std::vector<double>> errors = RelativeErrors(expected.rank_seconds, newest);
  if (errors.empty()) return slowdowns;

  // All context-parallel groups use the same layout, so slowdown i of the result is the largest
  // slowdown of any group's i-th rank.
  std::vector<double> corrected(slowdowns.size(), 1);
  for (size_t first = 0; first < errors.size(); first += slowdowns.size()) {
    std::vector<double> group = slowdowns;
    for (size_t position = 0; position < group.size(); ++position) {
      group[position] *= Correction(errors[first + position]);
    }
    const double fastest = std::ranges::min(group);
    for (size_t position = 0; position < group.size(); ++position) {
      const double slowdown = std::min(group[position] / fastest, kMaxSlowdown);
      if (slowdown > kSlowdownTolerance)
        corrected[position] = std::max(corrected[position], slowdown);
    }
  }
  return corrected;
}

}  // namespace dsv::layout
