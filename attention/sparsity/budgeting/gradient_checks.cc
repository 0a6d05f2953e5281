#include "attention/sparsity/budgeting/gradient_checks.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "attention/sparsity/budgeting/allotment.h"

namespace dsv::sparsity {
namespace {

// This tolerance gives a mean gradient cosine of 0.975 on the most sensitive model we measured.
constexpr double kCautiousTolerance = 0.025;
// A few lucky checks must not leave a run with very few keys. So the tolerance is capped at this
// value. The cap rises if the user's `gradient_cosine` is below the default.
constexpr double kMostTolerance = 0.1;
// Nine clips in ten should reach the target, so the budgets are set for a clip that is this number
// of standard deviations more sensitive than the median clip.
constexpr double kNinthDecile = 1.28;
// Cosines differ from clip to clip. So that densities do not follow that noise, a tolerance changes
// only by more than this factor, unless a check misses the target.
constexpr double kLeastChange = 1.2;
// A check says little about much larger errors than the one it measured. So a tolerance above the
// cautious one is at most this multiple of the tolerance that the last check tested.
constexpr double kMostUntestedRise = 1.5;
// The shortest interval between checks, in steps, after the initial checks (see FirstChecks).
constexpr double kLeastInterval = 8;
// A run's age is the number of steps since its dense warm-up, plus this typical warm-up length.
constexpr double kWarmUpAge = 12;

// Returns the number of checks that a run starts with, on consecutive steps of its dense warm-up.
int64_t FirstChecks(const Options& options) {
  return std::clamp<int64_t>(options.steps / 500, 2, 4);
}

// Returns the number of steps from a check at `age` to the next check. A model changes fastest
// early in its run, so each check comes at a fixed multiple of the previous check's age. That
// multiple is chosen so that the run's checks take about 1.5% of its time, and even a short run
// makes one check after its warm-up.
double UsualInterval(const Options& options, double age) {
  constexpr double kTimeShare = 0.015;
  // A check makes at most one sparse pass and one dense pass. `cost` is their time in sparse steps.
  const double cost = 1 + RelativeStepTime(options, options.max_tokens, 1) /
                              RelativeStepTime(options, options.max_tokens, layout::kUsualDensity);
  const double steps = std::max(static_cast<double>(options.steps), age);
  const double checks = std::max(1.0, std::round(kTimeShare * steps / cost));
  // The + 1 and the 1.1 put the last check past the run's end, since a late check would be wasted.
  const double multiple = std::pow(1.1 * steps / kWarmUpAge, 1 / (checks + 1));
  // Late in a long run, the cap on the interval ensures that checks still take 0.5% of the time.
  return std::clamp(age * (multiple - 1), kLeastInterval, cost / 0.005);
}

// Returns the expected number of steps from a check at `age` to the next check.
double StepsInForce(const Options& options, double age) {
  const auto asked = static_cast<double>(options.check_every_steps.value_or(0));
  return std::max(UsualInterval(options, age), asked);
}

// Returns the factor by which one minus the cosine may grow at a fixed error in attention, between
// a check at `age` and the next check. A model that has much to learn has a large gradient, which
// hides attention's error. The gradient shrinks as the model learns, and we have seen one minus the
// cosine grow tenfold in the 50 steps after the warm-up. The result is about 8 for those 50 steps,
// and falls towards 1 as the run goes on.
double FearedGrowth(const Options& options, double age) {
  constexpr double kRate = 13;
  const double next_age = age + StepsInForce(options, age);
  return std::exp(kRate * (1 / std::sqrt(age) - 1 / std::sqrt(next_age)));
}

// Returns the factor that converts a tolerance for the default target cosine into a tolerance for
// the user's target, assuming that 1 - cosine grows with the square of attention's error.
double Looseness(const Options& options) {
  return std::sqrt((1 - options.gradient_cosine) / (1 - kUsualGradientCosine));
}

double CautiousTolerance(const Options& options) {
  return kCautiousTolerance * std::min(1.0, Looseness(options));
}

// Rounds a tolerance to a power of 2^(1/8), so that a rounding error in a cosine does not change
// the heads' densities.
double Rounded(double tolerance) {
  constexpr double kStepsPerOctave = 8;
  return std::exp2(std::round(kStepsPerOctave * std::log2(tolerance)) / kStepsPerOctave);
}

}  // namespace

GradientChecks::GradientChecks(const Options& options) : options_(options) { Forget(); }

bool GradientChecks::Due(const Stages& stages) const {
  if (options_.check_every_steps == 0 || stages.EndsDense(options_)) return false;
  const bool controls = options_.rule == BudgetRule::kGradient;
  const double since = Get(kStepsSinceCheck);
  if (Get(kChecks) > 0 && since == 0) return false;
  const int64_t first_checks = FirstChecks(options_);
  if (!stages.warmed_up) return controls && stages.WarmUpStepsLeft(options_) <= first_checks;
  if (controls && (Get(kChecks) < static_cast<double>(first_checks) || MeasuresRounding()))
    return true;
  if (Get(kChecks) == 0) return stages.RampProgress(options_) == 1;
  return since >= Interval();
}

double GradientChecks::Interval() const {
  if (options_.check_every_steps) return static_cast<double>(*options_.check_every_steps);
  return Get(kMissed) != 0 ? kLeastInterval : UsualInterval(options_, AgeAtCheck());
}

bool GradientChecks::MayRise(const Stages& stages) const {
  return Due(stages) && !MeasuresRounding() && Get(kStepsSinceCheck) < Interval() + 1;
}

bool GradientChecks::Overdue() const {
  // A check needs a clip with sparse heads, so a due check may have to wait some steps for one.
  constexpr double kGraceSteps = 100;
  return Get(kStepsSinceCheck) > StepsInForce(options_, AgeAtCheck()) + kGraceSteps;
}

double GradientChecks::AgeAtCheck() const { return kWarmUpAge + Get(kSparseStepsAtCheck); }

void GradientChecks::Add(const Stages& stages, const KindCounts& clips, double error,
                         double cosine) {
  const auto steps = static_cast<int64_t>(Get(kStepsSinceCheck));
  const double earlier_age = AgeAtCheck();
  for (int index = 0; index < ClipKind::kCount; ++index) {
    checked_tolerances_.data_ptr<double>()[index] = Tolerance(stages, ClipKind::At(index));
  }
  Set(kStepsSinceCheck, 0);
  Set(kSparseStepsAtCheck, stages.warmed_up ? static_cast<double>(stages.stage_steps) : 0);
  if (MeasuresRounding()) {
    Set(kWantsRounding, 0);
    Set(kMissed, 0);
    const double earlier = Get(kRoundingLoss);
    Set(kRoundingLoss, std::lerp(earlier, std::max(1 - cosine, 1e-12), earlier == 0 ? 1 : 0.5));
    return;
  }
  // An error of 0 means that every head ran dense, so the check says nothing about sparsity.
  if (error <= 0) return;
  Set(kChecks, Get(kChecks) + 1);
  sensitivity_.Drift(steps, AgeAtCheck() / earlier_age);
  sensitivity_.Add(clips, error, cosine);
  if (options_.rule != BudgetRule::kGradient) return;
  const bool missed = cosine < Target();
  Set(kMissed, missed ? 1 : 0);

  // More keys do not help if floating-point rounding is what lowers the cosine. So the next check
  // measures rounding if this check missed the target even at the cautious tolerance, or if the
  // tolerance is below 0.8 of the cautious tolerance and rounding has never been measured. The 1.01
  // allows for a predicted error slightly above the tolerance.
  const double cautious = CautiousTolerance(options_);
  const ClipKind kind =
      ClipKind::At(static_cast<int>(std::ranges::max_element(clips) - clips.begin()));
  const bool falls_first_time =
      Get(kChecks) >= 2 && Get(kRoundingLoss) == 0 && Tolerance(stages, kind) < 0.8 * cautious;
  if ((missed && error < 1.01 * cautious) || falls_first_time) Set(kWantsRounding, 1);
}

void GradientChecks::EndStep() { Set(kStepsSinceCheck, Get(kStepsSinceCheck) + 1); }

void GradientChecks::Forget() {
  sensitivity_ = {};
  figures_ = at::zeros({kFigures}, at::kDouble);
  checked_tolerances_ = at::full({ClipKind::kCount}, kCautiousTolerance, at::kDouble);
}

double GradientChecks::Target() const {
  const double asked = options_.gradient_cosine;
  return std::min(asked, 1 - Get(kRoundingLoss) - (1 - asked) / 2);
}

double GradientChecks::Tolerance(const Stages& stages, ClipKind kind) const {
  const double cautious = CautiousTolerance(options_);
  // The warm-up's first check runs at the highest tolerance, and so does the second if the first
  // reached the target. Such checks are cheap, and they measure the lowest densities that the run
  // may later use.
  if (!stages.warmed_up && Get(kChecks) < 2 && Get(kMissed) == 0) {
    return kMostTolerance * std::min(1.0, Looseness(options_));
  }
  if (Get(kChecks) == 0) return cautious;
  const double checked = checked_tolerances_.const_data_ptr<double>()[kind.index()];
  const double allowed = std::min(SupportedTolerance(kind, AgeAtCheck()),
                                  std::max(cautious, kMostUntestedRise * checked));
  const bool changes_little = allowed < kLeastChange * checked && checked < kLeastChange * allowed;
  const double held = changes_little && Get(kMissed) == 0 ? checked : allowed;
  if (Overdue()) return std::min(held, cautious);
  if (!MayRise(stages)) return held;
  // A larger rise takes effect in the step of a check, so that the check tests the new tolerance.
  const double next = SupportedTolerance(kind, AgeAtCheck() + (stages.warmed_up ? Interval() : 0));
  return next > kLeastChange * held ? next : held;
}

double GradientChecks::SupportedTolerance(ClipKind kind, double age) const {
  const double cautious = CautiousTolerance(options_);
  const auto fitted = [&](double cosine, double deviations) {
    return sensitivity_.ErrorFor(kind, cosine, deviations);
  };
  // The tolerance rises above its cautious value only as far as would still be safe if the model
  // grew more sensitive before the next check.
  const double allowed_loss = (1 - options_.gradient_cosine) / FearedGrowth(options_, age);
  const double loose = Rounded(fitted(1 - allowed_loss, kNinthDecile));
  if (loose > cautious) return std::min(loose, kMostTolerance * std::max(1.0, Looseness(options_)));
  // In a model that amplifies rounding errors, some clips miss the target with any number of keys.
  // So the tolerance has a floor, which grows with kRoundingLoss and equals kCautiousTolerance when
  // rounding lowers the cosine by 0.007. The floor is never so high that the median clip would miss
  // the target.
  const double floor =
      std::min(kCautiousTolerance * std::sqrt(Get(kRoundingLoss) / 0.007), fitted(Target(), 0));
  return std::min(cautious, Rounded(std::max(floor, fitted(Target(), kNinthDecile))));
}

bool GradientChecks::Settled() const {
  return Get(kChecks) == 0 || (Get(kMissed) == 0 && !MeasuresRounding());
}

NamedTensors GradientChecks::State() const {
  NamedTensors state = sensitivity_.State();
  state["gradient_checks"] = figures_;
  state["checked_tolerances"] = checked_tolerances_;
  return state;
}

}  // namespace dsv::sparsity
