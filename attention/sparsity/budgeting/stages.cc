#include "attention/sparsity/budgeting/stages.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace dsv::sparsity {

bool Stages::Finishing(const Options& options) const {
  return options.dense_finish && steps_done + 1 >= options.dense_finish->first_step;
}

double Stages::RampProgress(const Options& options) const {
  // Density falls in a few large decrements, since each change can cause attention's work to be
  // redistributed over the ranks.
  constexpr double kStairs = 8;
  if (!warmed_up) return 0;
  if (stage_steps >= options.ramp_steps) return 1;
  return std::ceil(kStairs * static_cast<double>(stage_steps + 1) /
                   static_cast<double>(options.ramp_steps + 1)) /
         kStairs;
}

Pace Stages::PaceOf(const Options& options, bool overshoots) const {
  if (!warmed_up) return {.learn_every = 1, .profile_every = 8, .error_decay = 0.4};
  if (stage_steps < options.settling_steps) {
    return {.learn_every = 1, .profile_every = 8, .error_decay = 0.7};
  }
  if (overshoots) return {.learn_every = 4, .profile_every = 8, .error_decay = 0.5};
  // A model changes fastest early in its run, so densities that are set from its measured error
  // need more frequent profiles then.
  const int64_t least = options.FollowsError() ? 16 : 64;
  const auto every = std::clamp<int64_t>(std::bit_floor<uint64_t>(stage_steps / 2), least, 64);
  return {.learn_every = every / 4, .profile_every = every, .error_decay = 0.8};
}

// The rate starts high because the predictors start from random weights. Later they need only track
// the model's changes.
double Stages::PredictorLearningRate() const {
  constexpr double kFirst = 0.2;
  constexpr double kLast = 0.05;
  if (warmed_up) return kLast;
  return std::max(kLast, kFirst / std::sqrt(1 + static_cast<double>(stage_steps) / 25));
}

}  // namespace dsv::sparsity
