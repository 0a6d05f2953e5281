// Training has up to three stages. In the warm-up, attention is dense while the predictors (learnt
// projections that score keys) are trained. The sparse stage follows. That stage may begin with a
// ramp, in which the fraction of the keys that are attended to falls gradually. In the last stage,
// the dense finish, the weights adapt to dense attention again.
//
// The stage also decides how often the predictors learn and how often the heads are profiled, which
// means comparing sparse with exact attention on a sample of queries.

#pragma once

#include <cstdint>

#include "attention/sparsity/options.h"

namespace dsv::sparsity {

// A Pace gives the number of steps between updates of the predictors, and between profiles.
struct Pace {
  int64_t learn_every;
  int64_t profile_every;
  // Each profile measures the error of sparse attention's output. In the moving average of those
  // errors, each new profile multiplies the weight of the earlier profiles by this factor.
  double error_decay;
};

struct Stages {
  // Returns whether the current step (between steps, the next step) is in the dense finish.
  bool Finishing(const Options& options) const;
  // Returns whether the current step is in or after the dense finish, and also runs both its
  // forward and its backward pass dense.
  bool EndsDense(const Options& options) const;
  // Returns the number of steps until the warm-up reaches its minimum length, counting the current
  // step.
  int64_t WarmUpStepsLeft(const Options& options) const;
  // Returns the fraction of the ramp that is complete: 0 during the warm-up, and 1 after the ramp.
  double RampProgress(const Options& options) const;
  // `overshoots` says whether the last profile found far more error in attention than expected.
  Pace PaceOf(const Options& options, bool overshoots) const;
  double PredictorLearningRate() const;

  bool warmed_up = false;
  // The number of steps completed in the warm-up or, once `warmed_up` is true, since the warm-up.
  int64_t stage_steps = 0;
  // The number of steps that have ended in the whole run.
  int64_t steps_done = 0;
};

}  // namespace dsv::sparsity
