// The budgets of all of a model's heads for one kind of clip, under each rule.

#pragma once

#include <span>
#include <vector>

#include "attention/sparsity/budgeting/budget.h"
#include "attention/sparsity/measuring/profiler.h"
#include "attention/sparsity/options.h"

namespace dsv::sparsity {

// What is known of the heads, block after block.
struct HeadCurves {
  std::span<const HeadProfile> profiles;
  std::vector<KeptCurve> errors;  // ErrorProfile's curves; empty if none has been measured.
};

struct AllotmentGoal {
  KeyGeometry geometry;
  double tolerance = 0;  // Only the rules `error` and `gradient` read it.
  double ramp_progress = 1;
};

// Heads that were never profiled, such as those of a block that the model does not call, run dense
// and do not count towards any mean.
std::vector<HeadBudget> Allot(const Options& options, const HeadCurves& heads,
                              const AllotmentGoal& goal);

// The relative error that `budgets` leave in attention's output: its root mean square over the
// profiled heads.
double ErrorLeft(std::span<const HeadBudget> budgets, const HeadCurves& heads);

// A training step's time at a mean density, in units of dense attention's time. It is worked out
// from the model's width and not timed, so that equal jobs get equal budgets on any machine.
double RelativeStepTime(const Options& options, int64_t tokens, double density);

}  // namespace dsv::sparsity
