#include "attention/sparsity/budgeting/gradient_checks.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace dsv::sparsity {
namespace {

// This tolerance keeps a cosine of 0.975 on the most sensitive model that we have measured.
constexpr double kCautiousTolerance = 0.025;
// Early in training, the gradient can be insensitive to an error that matters later. So the
// tolerance is capped at this, unless the user asks for a lower cosine than the default.
constexpr double kMostTolerance = 0.1;
// The share of a long run's time that its checks may take.
constexpr double kTimeShare = 0.01;
// Clips differ, so the budgets aim for a mean cosine above the target. The margin is this share of
// the gap between the target and 1, which makes the mean 0.98 for a target of 0.97.
constexpr double kMargin = 1.0 / 3;

// Returns the number of checks that a run starts with, on consecutive steps. In the dense warm-up
// (see stages.h), each costs only an extra sparse pass, since the step itself supplies the dense
// gradient. By default the warm-up may last a fifth of the run, so this allows one check for every
// hundred steps of the run.
int64_t FirstChecks(const Options& options) {
  return std::clamp<int64_t>(options.max_dense_steps / 20, 2, 4);
}

// Returns the number of steps between the first checks and the next one. A model's sensitivity can
// grow tenfold in its first few dozen steps, so a run of 1,000 steps or more looks again soon. In a
// shorter run, that extra check would take too large a share of the time.
int64_t FirstInterval(const Options& options) {
  if (options.max_dense_steps >= 200) return 16;
  return options.dense_finish ? std::min<int64_t>(64, options.dense_finish->last_step / 3) : 64;
}

// Returns the factor by which the target changes a tolerance that suits the default target, if one
// minus the cosine grows with the square of attention's error.
double Looseness(const Options& options) {
  return std::sqrt((1 - options.gradient_cosine) / (1 - kUsualGradientCosine));
}

double CautiousTolerance(const Options& options) {
  return kCautiousTolerance * std::min(1.0, Looseness(options));
}

// Rounds a tolerance down to a fixed scale, so that a rounding error in a cosine does not change
// the heads' densities.
double Rounded(double tolerance) {
  constexpr double kStepsPerOctave = 8;
  return std::exp2(std::floor(kStepsPerOctave * std::log2(tolerance)) / kStepsPerOctave);
}

}  // namespace

GradientChecks::GradientChecks(const Options& options)
    : options_(options), figures_(at::zeros({kFigures}, at::kDouble)) {}

bool GradientChecks::Due(const Stages& stages, double step_speedup) const {
  if (options_.check_every_steps == 0 || stages.EndsDense(options_)) return false;
  const bool controls = options_.rule == BudgetRule::kGradient;
  const double since = Get(kStepsSinceCheck);
  if (Get(kChecks) > 0 && since == 0) return false;
  const int64_t first_checks = FirstChecks(options_);
  if (!stages.warmed_up) return controls && stages.WarmUpStepsLeft(options_) <= first_checks;
  if (controls && (Get(kChecks) < static_cast<double>(first_checks) || MeasuresRounding()))
    return true;
  if (Get(kChecks) == 0) return stages.RampProgress(options_) == 1;
  if (options_.check_every_steps) return since >= *options_.check_every_steps;
  if (Get(kMissed) != 0) return since >= 8;
  // A model changes fastest early in its run, so checks grow rarer as the run goes on.
  const auto first = static_cast<double>(FirstInterval(options_));
  return since >= std::clamp(3 * Get(kSparseStepsAtCheck), first, step_speedup / kTimeShare);
}

void GradientChecks::Add(const Stages& stages, const KindCounts& clips, double error,
                         double cosine) {
  const auto steps = static_cast<int64_t>(Get(kStepsSinceCheck));
  Set(kStepsSinceCheck, 0);
  Set(kSparseStepsAtCheck, stages.warmed_up ? static_cast<double>(stages.stage_steps) : 0);
  if (MeasuresRounding()) {
    Set(kWantsRounding, 0);
    Set(kMissed, 0);
    const double earlier = Get(kRoundingLoss);
    Set(kRoundingLoss, std::lerp(earlier, std::max(1 - cosine, 1e-12), earlier == 0 ? 1 : 0.5));
    return;
  }
  // Clips that ran dense say nothing about the budgets.
  if (error <= 0) return;
  Set(kChecks, Get(kChecks) + 1);
  sensitivity_.Add(clips, error, cosine, steps);
  const bool missed = options_.rule == BudgetRule::kGradient && cosine < Target();
  Set(kMissed, missed ? 1 : 0);
  // Budgets can exceed their tolerance by a rounding error.
  if (missed && error < 1.01 * CautiousTolerance(options_)) Set(kWantsRounding, 1);
}

void GradientChecks::EndStep() { Set(kStepsSinceCheck, Get(kStepsSinceCheck) + 1); }

void GradientChecks::Forget() {
  sensitivity_ = {};
  figures_.zero_();
}

double GradientChecks::Target() const {
  const double asked = options_.gradient_cosine;
  return std::min(asked, 1 - Get(kRoundingLoss) - (1 - asked) / 2);
}

double GradientChecks::Tolerance(const Stages& stages, ClipKind kind) const {
  const double cautious = CautiousTolerance(options_);
  if (Get(kChecks) == 0) {
    // A loose tolerance makes the first check cheap, and shows attention's error well above the
    // effect of rounding.
    return stages.warmed_up ? cautious : cautious * kMostTolerance / kCautiousTolerance;
  }
  const auto fitted = [&](double cosine, double caution) {
    return Rounded(sensitivity_.ErrorFor(kind, cosine, caution));
  };
  // A few checks leave the fit uncertain, so the tolerance rises above its cautious value only as
  // far as a pessimistic fit allows. It falls below that value only if the plain fit calls for it.
  const double mean_cosine = std::lerp(options_.gradient_cosine, 1.0, kMargin);
  const double pessimistic = fitted(mean_cosine, /*caution=*/1);
  if (pessimistic > cautious) {
    return std::min(pessimistic, kMostTolerance * std::max(1.0, Looseness(options_)));
  }
  // Once rounding causes half of the loss of cosine, further keys cost much and gain little.
  const double reachable = std::min(mean_cosine, 1 - 2 * Get(kRoundingLoss));
  return std::min(cautious, fitted(reachable, /*caution=*/0));
}

bool GradientChecks::Settled() const {
  return Get(kChecks) == 0 || (Get(kMissed) == 0 && !MeasuresRounding());
}

NamedTensors GradientChecks::State() const {
  NamedTensors state = sensitivity_.State();
  state["gradient_checks"] = figures_;
  return state;
}

}  // namespace dsv::sparsity
