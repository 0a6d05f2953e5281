// The stages of a run: a dense warm-up, the sparse stage with its ramp, and a dense finish. The
// stage also decides how often the predictors learn and the heads are profiled.

#pragma once

#include <cstdint>

#include "attention/sparsity/options.h"

namespace dsv::sparsity {

struct Pace {
  int64_t learn_every;
  int64_t profile_every;
  double error_decay;  // The weight that earlier errors keep when a new profile is added.
};

struct Stages {
  // Whether the step under way, or between steps the next one, belongs to the dense finish.
  bool Finishing(const Options& options) const;
  // This is 0 during the warm-up, and 1 once the next step runs at its full sparsity.
  double RampProgress(const Options& options) const;
  // `overshoots` says that the last profile found more error than the budgets allow.
  Pace PaceOf(const Options& options, bool overshoots) const;
  double PredictorLearningRate() const;

  bool warmed_up = false;
  int64_t stage_steps = 0;  // The steps that have ended in the warm-up, or since it ended.
  int64_t steps_done = 0;   // The steps that have ended in the whole run.
};

}  // namespace dsv::sparsity
