// What the planner learns from the steps that have run.

#pragma once

#include <optional>
#include <vector>

#include "attention/layout/rebalance.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::planner {

using Steps = std::vector<const v1::StepMetrics*>;

// Fewer steps than this say too little about a layout or a rank.
inline constexpr int kStepsToMeasure = 5;

// The steps, oldest first, that ran under layout `version` in `stage` at about `density`, and that
// have a usable time for every rank of some number of groups of `ranks`.
Steps ComparableSteps(const std::vector<v1::StepMetrics>& steps, int64_t version, v1::Stage stage,
                      double density, int ranks);

// Those that ran under layout `version`.
std::vector<layout::TimedStep> TimedSteps(const std::vector<v1::StepMetrics>& steps,
                                          int64_t version);

// Medians over `steps`; absent if they are too few. With several data-parallel groups, each place
// in the group gets its slowest rank's time.
std::optional<v1::LayoutCost> MeasuredCost(const Steps& steps, int ranks);

// Corrects `slowdowns`, under which the ranks should have taken `predicted_seconds`, from what they
// took. Only ranks' times relative to each other count, so clips may differ in size and the
// calibration may be off by a factor. A rank's figure moves only if nearly every step says that it
// is well off. A group's fastest rank comes out at 1.
std::vector<double> CorrectSlowdowns(const std::vector<double>& slowdowns,
                                     const std::vector<double>& predicted_seconds,
                                     const Steps& steps);

}  // namespace dsv::planner
