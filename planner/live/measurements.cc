#include "planner/live/measurements.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace dsv::planner {
namespace {

constexpr double kDensityTolerance = 0.1;
// Slowdowns follow this many of the newest steps.
constexpr size_t kSlowdownSteps = 12;
// Errors within this factor are put down to noise and to the cost model.
constexpr double kSlowdownTolerance = 1.1;
// So that the slowest rank can keep enough work to show when it recovers.
constexpr double kMaxSlowdown = 8;
// A rank with less than this share of the mean work is timed too coarsely to judge.
constexpr double kLeastLoad = 0.05;

// The lower of the two values that the quantile falls between.
double Quantile(std::vector<double> values, double quantile) {
  const auto nth = values.begin() + static_cast<ptrdiff_t>(quantile * (values.size() - 1));
  std::ranges::nth_element(values, nth);
  return *nth;
}

double Median(const std::vector<double>& values) { return Quantile(values, 0.5); }

double Mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

bool HasTimes(const v1::StepMetrics& step, int ranks) {
  const auto& seconds = step.rank_attention_seconds();
  return seconds.size() % ranks == 0 &&
         std::ranges::all_of(seconds, [](double s) { return s >= 0 && std::isfinite(s); }) &&
         std::ranges::any_of(seconds, [](double s) { return s > 0; });
}

// For each rank of the job, by step: its measured over its predicted time, against its group's
// median. Ranks that cannot be judged get none.
std::vector<std::vector<double>> RelativeErrors(const std::vector<double>& predicted,
                                                const Steps& steps) {
  const size_t ranks = predicted.size();
  const double least_seconds = kLeastLoad * Mean(predicted);
  std::vector<std::vector<double>> errors;
  for (const v1::StepMetrics* step : steps) {
    const auto& measured = step->rank_attention_seconds();
    errors.resize(std::max<size_t>(errors.size(), measured.size()));
    for (int first = 0; first < measured.size(); first += ranks) {
      std::vector<int> judged;
      std::vector<double> ratios;
      for (size_t place = 0; place < ranks; ++place) {
        if (predicted[place] < least_seconds || measured[first + place] == 0) continue;
        judged.push_back(first + place);
        ratios.push_back(measured[first + place] / predicted[place]);
      }
      if (judged.empty()) continue;
      const double typical = Median(ratios);
      for (size_t i = 0; i < judged.size(); ++i) errors[judged[i]].push_back(ratios[i] / typical);
    }
  }
  return errors;
}

// The factor by which one rank's errors call for its slowdown to change.
double Correction(const std::vector<double>& errors) {
  if (std::ssize(errors) < kStepsToMeasure) return 1;
  const auto slow = std::ranges::count_if(errors, [](double e) { return e > kSlowdownTolerance; });
  const auto fast =
      std::ranges::count_if(errors, [](double e) { return e < 1 / kSlowdownTolerance; });
  const bool consistent = 5 * std::max(slow, fast) >= 4 * std::ssize(errors);
  return consistent ? Median(errors) : 1;
}

}  // namespace

Steps ComparableSteps(const std::vector<v1::StepMetrics>& steps, int64_t version, v1::Stage stage,
                      double density, int ranks) {
  Steps comparable;
  for (const v1::StepMetrics& step : steps) {
    if (step.layout_version() == version && step.stage() == stage &&
        std::abs(step.density() - density) <= kDensityTolerance * density &&
        HasTimes(step, ranks)) {
      comparable.push_back(&step);
    }
  }
  return comparable;
}

std::vector<layout::TimedStep> TimedSteps(const std::vector<v1::StepMetrics>& steps,
                                          int64_t version) {
  std::vector<layout::TimedStep> timed;
  for (const v1::StepMetrics& step : steps) {
    if (step.layout_version() != version) continue;
    timed.push_back({step.tokens(), step.density(), step.step_seconds()});
  }
  return timed;
}

std::optional<v1::LayoutCost> MeasuredCost(const Steps& steps, int ranks) {
  if (std::ssize(steps) < kStepsToMeasure) return std::nullopt;
  std::vector<std::vector<double>> by_place(ranks, std::vector<double>(steps.size()));
  std::vector<double> step_seconds;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (int rank = 0; rank < steps[i]->rank_attention_seconds_size(); ++rank) {
      double& slowest = by_place[rank % ranks][i];
      slowest = std::max(slowest, steps[i]->rank_attention_seconds(rank));
    }
    step_seconds.push_back(steps[i]->step_seconds());
  }
  std::vector<double> medians(ranks);
  std::ranges::transform(by_place, medians.begin(), Median);
  const double mean = Mean(medians);
  v1::LayoutCost cost;
  cost.mutable_rank_seconds()->Add(medians.begin(), medians.end());
  cost.set_imbalance(mean > 0 ? std::ranges::max(medians) / mean : 1);
  cost.set_step_seconds(Median(step_seconds));
  return cost;
}

std::vector<double> CorrectSlowdowns(const std::vector<double>& slowdowns,
                                     const std::vector<double>& predicted_seconds,
                                     const Steps& steps) {
  const Steps newest(steps.end() - std::min(steps.size(), kSlowdownSteps), steps.end());
  const std::vector<std::vector<double>> errors = RelativeErrors(predicted_seconds, newest);
  if (errors.empty()) return slowdowns;

  // Data-parallel groups share one layout, so a place is as slow as its slowest rank.
  std::vector<double> corrected(slowdowns.size(), 1);
  for (size_t first = 0; first < errors.size(); first += slowdowns.size()) {
    std::vector<double> group = slowdowns;
    for (size_t place = 0; place < group.size(); ++place) {
      group[place] *= Correction(errors[first + place]);
    }
    const double fastest = std::ranges::min(group);
    for (size_t place = 0; place < group.size(); ++place) {
      const double slowdown = std::min(group[place] / fastest, kMaxSlowdown);
      if (slowdown > kSlowdownTolerance) corrected[place] = std::max(corrected[place], slowdown);
    }
  }
  return corrected;
}

}  // namespace dsv::planner
