#include "attention/sparsity/budgeting/stages.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace dsv::sparsity {

bool Stages::Finishing(const Options& options) const {
  return options.dense_finish && steps_done + 1 >= options.dense_finish->first_step;
}

bool Stages::EndsDense(const Options& options) const {
  const std::optional<DenseFinish>& finish = options.dense_finish;
  if (!finish || !Finishing(options)) return false;
  return !warmed_up || !finish->sparse_backward || steps_done >= finish->last_step;
}

int64_t Stages::WarmUpStepsLeft(const Options& options) const {
  return std::min(options.min_dense_steps, options.max_dense_steps) - stage_steps;
}

double Stages::RampProgress(const Options& options) const {
  // Density falls in at most this many decrements, since each change of density can cause
  // attention's work to be redistributed over the ranks.
  constexpr double kStairs = 8;
  if (!warmed_up) return 0;
  if (stage_steps >= options.ramp_steps) return 1;
  return std::ceil(kStairs * static_cast<double>(stage_steps + 1) /
                   static_cast<double>(options.ramp_steps + 1)) /
         kStairs;
}

Pace Stages::PaceOf(const Options& options, bool overshoots) const {
  if (!warmed_up) {
    // Gradient checks (see gradient_checks.h) relate the gradient's accuracy to the error in
    // attention that the profiles predict, so that prediction must be accurate by the first check.
    // The warm-up therefore ends with a profile in every step. The first of those profiles discards
    // the earlier errors, which were measured with untrained predictors.
    const int64_t left = WarmUpStepsLeft(options);
    const int64_t series = std::min<int64_t>(8, 2 * (left + stage_steps) / 3);
    if (options.rule == BudgetRule::kGradient && left <= series) {
      return {.learn_every = 1, .profile_every = 1, .error_decay = left == series ? 0 : 0.85};
    }
    return {.learn_every = 1, .profile_every = 8, .error_decay = 0.4};
  }
  if (stage_steps < options.settling_steps) {
    return {.learn_every = 1, .profile_every = 8, .error_decay = 0.7};
  }
  if (overshoots) return {.learn_every = 4, .profile_every = 8, .error_decay = 0.5};
  // A model changes fastest early in training. So if the densities are set from attention's
  // measured error, the interval between profiles starts at 16 steps and grows to 64.
  const int64_t least = options.FollowsError() ? 16 : 64;
  const auto every = std::clamp<int64_t>(std::bit_floor<uint64_t>(stage_steps / 2), least, 64);
  return {.learn_every = every / 4, .profile_every = every, .error_decay = 0.8};
}

// The learning rate starts high because the predictors start from random weights. Later the
// predictors need only track the model's changes.
double Stages::PredictorLearningRate() const {
  constexpr double kFirst = 0.2;
  constexpr double kLast = 0.05;
  if (warmed_up) return kLast;
  return std::max(kLast, kFirst / std::sqrt(1 + static_cast<double>(stage_steps) / 25));
}

}  // namespace dsv::sparsity
