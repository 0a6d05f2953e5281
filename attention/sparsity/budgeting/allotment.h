// This file sets the budgets of all of a model's heads for one kind of clip (one size and one range
// of noise levels), by the rule in Options::rule. A head's budget is its density, the fraction of
// the keys that it attends to. Budgets come from profiles, which compare sparse with exact
// attention on a sample of queries. A profile gives, at every density, each head's error and the
// fraction of its softmax weight that lies on the selected keys.

#pragma once

#include <span>
#include <vector>

#include "attention/sparsity/budgeting/budget.h"
#include "attention/sparsity/measuring/profiler.h"
#include "attention/sparsity/options.h"

namespace dsv::sparsity {

// The profiles' results for every head of the model, in the order [blocks, heads].
struct HeadCurves {
  std::span<const HeadProfile> profiles;
  // For each head and density, one minus the output's squared relative error (see ErrorProfile).
  // The list is empty if no error has been measured.
  std::vector<KeptCurve> errors;
};

struct AllotmentGoal {
  KeyGeometry geometry;
  // The relative error allowed in attention's output. Only the rules `error` and `gradient` use it.
  double tolerance = 0;
  // The fraction completed of the gradual fall in density that begins sparse training. At 0 the
  // budgets are dense, and at 1 the budgets are as sparse as Options::rule allows.
  double ramp_progress = 1;
};

// Returns each head's budget. Heads that were never profiled, such as those of a block that the
// model does not call, run dense and do not count towards the mean density or error. If no head has
// been profiled, the rules `budget` and `mass` give all heads the same budget.
std::vector<HeadBudget> Allot(const Options& options, const HeadCurves& heads,
                              const AllotmentGoal& goal);

// Returns the relative error that `budgets` leave in attention's output, as a root mean square over
// the profiled heads.
double ErrorLeft(std::span<const HeadBudget> budgets, const HeadCurves& heads);

// Returns a training step's time when the heads' mean density is `density`, divided by the time
// that a dense step spends in attention. The result is estimated from the model's width instead of
// being measured, so that equal jobs get equal budgets on any machine.
double RelativeStepTime(const Options& options, int64_t tokens, double density);

}  // namespace dsv::sparsity
