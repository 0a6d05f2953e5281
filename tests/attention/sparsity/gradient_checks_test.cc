#include "attention/sparsity/budgeting/gradient_checks.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "attention/sparsity/budgeting/allotment.h"
#include "attention/sparsity/measuring/gradient_sketch.h"
#include "attention/sparsity/settings.h"

namespace dsv::sparsity {
namespace {

// One minus the cosine that a made-up model gives for a kind of clip and an error in attention.
using Model = std::function<double(ClipKind, double error, int64_t step)>;

// The attention of Wan 1.3B, whose sparse steps are about 2.5 times as fast as its dense steps.
const Options kWan = {.heads = 12, .max_tokens = 32768};

struct Outcome {
  double missed = 0;  // The share of the sparse steps below the target.
  double mean_cosine = 0;
  int sparse_checks = 0;
  double target = 0;
  double least_tolerance = 1;  // In the sparse stage.
  // How often one kind of clip's tolerance changed in the sparse stage, and in how many steps it
  // was far above the tolerance that the latest check had tested.
  int changes = 0;
  int untested_rises = 0;
};

// Runs the checks of a default job, whose clips scatter about the model as real footage does.
Outcome Simulate(const Model& model, uint64_t seed, double rounding_loss = 0,
                 double rounding_scatter = 1e-12, int64_t steps = 1000) {
  const Options options = ApplySettings(kWan, {{"inference", "sparse"}}, steps);
  GradientChecks checks(options);
  Stages stages;
  std::mt19937_64 random(seed);
  std::lognormal_distribution<double> scatter(0, 0.7);
  std::lognormal_distribution<double> rounding(0, rounding_scatter);
  Outcome outcome;
  constexpr ClipKind kWatched = {0, 1};
  double tolerance = 0;
  double tested = 0;
  for (; stages.steps_done < steps; ++stages.steps_done) {
    const ClipKind kind = {static_cast<int>(random() % 2),
                           static_cast<int>(random() % kNoiseBands)};
    const double error = checks.Tolerance(stages, kind);
    const double loss =
        (checks.MeasuresRounding() ? 0 : model(kind, error, stages.steps_done)) * scatter(random);
    const double cosine = 1 - loss - std::min(0.5, rounding_loss * rounding(random));
    const double before = tolerance;
    if (kind.index() == kWatched.index()) tolerance = error;
    if (checks.Due(stages)) tested = tolerance = checks.Tolerance(stages, kWatched);
    if (stages.warmed_up) {
      outcome.changes += tolerance != before ? 1 : 0;
      outcome.untested_rises += tolerance > std::max(0.025, 1.5 * tested) ? 1 : 0;
      outcome.missed += cosine < checks.Target() ? 1 : 0;
      outcome.mean_cosine += cosine;
      outcome.least_tolerance = std::min(outcome.least_tolerance, error);
    }
    if (checks.Due(stages)) {
      KindCounts clips{};
      clips[kind.index()] = 1;
      checks.Add(stages, clips, error, cosine);
      outcome.sparse_checks += stages.warmed_up ? 1 : 0;
    }
    checks.EndStep();
    ++stages.stage_steps;
    if (!stages.warmed_up && stages.stage_steps >= options.min_dense_steps && checks.Settled()) {
      stages = {.warmed_up = true, .steps_done = stages.steps_done};
    }
  }
  outcome.missed /= static_cast<double>(stages.stage_steps);
  outcome.mean_cosine /= static_cast<double>(stages.stage_steps);
  outcome.target = checks.Target();
  return outcome;
}

TEST(GradientChecks, HoldModelsOfVeryDifferentSensitivityToOneTargetWithFewChecks) {
  for (const auto& [loss_at_a_tenth, exponent] : {std::pair(0.1, 2.3), {0.07, 0.85}, {0.5, 2.0}}) {
    const Model model = [loss = loss_at_a_tenth, power = exponent](ClipKind kind, double error,
                                                                   int64_t) {
      return loss * std::pow(error / 0.1, power) * (1 + 0.3 * kind.band) * (1 + 0.5 * kind.size);
    };
    constexpr int kSeeds = 24;
    Outcome mean;
    for (int seed = 0; seed < kSeeds; ++seed) {
      const Outcome outcome = Simulate(model, seed);
      mean.missed += outcome.missed / kSeeds;
      mean.mean_cosine += outcome.mean_cosine / kSeeds;
      mean.sparse_checks += outcome.sparse_checks;
    }
    SCOPED_TRACE(exponent);
    EXPECT_LT(mean.missed, 0.1);
    EXPECT_GT(mean.mean_cosine, 0.975);
    EXPECT_LT(mean.mean_cosine, 0.99) << "keys are being wasted";
    EXPECT_LE(mean.sparse_checks, 7 * kSeeds);
  }
}

TEST(GradientChecks, HoldAModelThatGrowsTenTimesAsSensitiveAfterItsWarmUp) {
  for (const int64_t steps : {100, 160, 250, 500, 1000, 2000}) {
    // A longer run raises its learning rate more slowly, so its model changes later.
    const double slowness = std::sqrt(std::max(1.0, static_cast<double>(steps) / 160));
    const Model model = [slowness](ClipKind, double error, int64_t step) {
      const double progress = std::clamp((static_cast<double>(step) / slowness - 15) / 30, 0., 1.);
      return 0.004 * std::pow(10, progress) * std::pow(error / 0.1, 2);
    };
    constexpr int kSeeds = 24;
    double missed = 0;
    for (int seed = 0; seed < kSeeds; ++seed) {
      missed += Simulate(model, seed, 0, 1e-12, steps).missed / kSeeds;
    }
    // If the tolerance made no allowance for the growth, 13 to 24% of the steps would miss.
    EXPECT_LT(missed, steps <= 1000 ? 0.1 : 0.125) << steps << " steps";
  }
}

TEST(GradientChecks, TestEveryLargeRiseOfTheToleranceAndSeldomChangeItOnASteadyModel) {
  const Model model = [](ClipKind, double error, int64_t) { return error * error; };
  int changes = 0;
  int checks = 0;
  for (int seed = 0; seed < 4; ++seed) {
    EXPECT_EQ(Simulate(model, seed, 0, 1e-12, /*steps=*/250).untested_rises, 0);
    const Outcome outcome = Simulate(model, seed, 0, 1e-12, /*steps=*/4000);
    EXPECT_EQ(outcome.untested_rises, 0);
    changes += outcome.changes;
    checks += outcome.sparse_checks;
  }
  // A tolerance that followed every check would change after four checks in five.
  EXPECT_LT(changes, checks / 2);
}

TEST(GradientChecks, AllowForWhatRoundingAloneDoes) {
  const Model model = [](ClipKind, double error, int64_t) { return 5 * error * error; };
  EXPECT_EQ(Simulate(model, 1).target, kUsualGradientCosine);
  const Outcome outcome = Simulate(model, 1, /*rounding_loss=*/0.05);
  EXPECT_NEAR(outcome.target, 0.935, 1e-9);
  EXPECT_LT(outcome.missed, 0.1);
}

TEST(GradientChecks, RoundingThatRuinsSomeClipsSeldomDrivesARunDenseAndNeverLoosensIt) {
  // These figures are like V-JEPA 2's in bf16, where every key gives a mean cosine of about 0.98.
  const Model model = [](ClipKind, double error, int64_t) {
    return 0.05 * std::pow(error / 0.1, 1.7);
  };
  constexpr int kSeeds = 24;
  int nearly_dense = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Outcome outcome =
        Simulate(model, seed, /*rounding_loss=*/0.007, /*rounding_scatter=*/1.3);
    nearly_dense += outcome.least_tolerance < 0.01 ? 1 : 0;
    EXPECT_GT(outcome.mean_cosine, 0.97) << seed;
  }
  EXPECT_LE(nearly_dense, kSeeds / 6);
}

TEST(GradientChecks, WithoutAnyTheToleranceIsCautious) {
  const Options options = ApplySettings({}, {}, 100);
  EXPECT_EQ(GradientChecks(options).Tolerance({.warmed_up = true}, {}), 0.025);
  EXPECT_TRUE(GradientChecks(options).Settled());
}

TEST(GradientChecks, TheSecondIsAsCheapAsTheFirstUnlessThatMissed) {
  const Options options = ApplySettings(kWan, {}, 250);
  for (const double cosine : {0.994, 0.94}) {
    GradientChecks checks(options);
    const double first = checks.Tolerance({}, {0, 0});
    EXPECT_DOUBLE_EQ(first, 0.1);
    checks.Add({}, {1}, /*error=*/0.1, cosine);
    EXPECT_EQ(checks.Tolerance({}, {0, 0}) == first, cosine > kUsualGradientCosine);
    EXPECT_LT(checks.Tolerance({.warmed_up = true}, {0, 0}), 0.05);
  }
}

TEST(GradientChecks, TheToleranceBecomesCautiousAgainIfTheyStop) {
  const Options options = ApplySettings(kWan, {}, 1000);
  const Stages stages = {.warmed_up = true};
  GradientChecks checks(options);
  for (int check = 0; check < 2; ++check) checks.Add({}, {1}, /*error=*/0.1, /*cosine=*/0.9999);
  for (int step = 0; step < 100; ++step) checks.EndStep();
  EXPECT_EQ(checks.Tolerance(stages, {0, 0}), 0.1);
  for (int step = 0; step < 100; ++step) checks.EndStep();
  EXPECT_EQ(checks.Tolerance(stages, {0, 0}), 0.025);
}

TEST(GradientChecks, AHigherToleranceLastsOneStepIfItsCheckIsNotMade) {
  const Options options = ApplySettings(kWan, {}, 250);
  const Stages stages = {.warmed_up = true};
  GradientChecks checks(options);
  for (int check = 0; check < 2; ++check) checks.Add({}, {1}, /*error=*/0.1, /*cosine=*/0.995);
  const double held = checks.Tolerance(stages, {0, 0});
  while (!checks.Due(stages)) checks.EndStep();
  EXPECT_GT(checks.Tolerance(stages, {0, 0}), 1.5 * held);
  checks.EndStep();
  EXPECT_EQ(checks.Tolerance(stages, {0, 0}), held);
}

TEST(GradientChecks, TheFirstRestOnSeveralProfilesAndNoneOfUntrainedPredictors) {
  const Options options = ApplySettings({}, {}, 2000);
  int profiles = 0;
  Stages stages;
  for (; !GradientChecks(options).Due(stages); ++stages.stage_steps) {
    const Pace pace = stages.PaceOf(options, /*overshoots=*/false);
    if (stages.stage_steps % pace.profile_every != 0) continue;
    profiles = pace.error_decay == 0 ? 1 : profiles + 1;
    EXPECT_EQ(pace.error_decay == 0, stages.stage_steps == 4);
  }
  EXPECT_EQ(stages.stage_steps, 8);
  EXPECT_EQ(profiles, 4);
}

// Returns the steps that a default run checks after its warm-up, if every check passes.
std::vector<int64_t> CheckedSteps(int64_t steps) {
  const Options options = ApplySettings(kWan, {}, steps);
  GradientChecks checks(options);
  std::vector<int64_t> checked;
  for (int64_t done = 0; done < steps; ++done, checks.EndStep()) {
    const bool warmed_up = done >= options.min_dense_steps;
    const Stages stages = {warmed_up, done - (warmed_up ? options.min_dense_steps : 0), done};
    if (!checks.Due(stages)) continue;
    checks.Add(stages, {1}, /*error=*/0.05, /*cosine=*/0.995);
    if (warmed_up) checked.push_back(done + 1);
  }
  return checked;
}

TEST(GradientChecks, ComeSoonAfterTheWarmUpAndTakeLittleOfARunOfAnyLength) {
  for (const int64_t steps : {100, 250, 400, 700, 1000, 5000, 50000}) {
    SCOPED_TRACE(steps);
    const std::vector<int64_t> checked = CheckedSteps(steps);
    ASSERT_FALSE(checked.empty());
    EXPECT_LE(checked[0], steps < 1000 ? 70 : 32);
    for (size_t i = 1; i < checked.size(); ++i) EXPECT_LE(checked[i] - checked[i - 1], 750);
    // In sparse steps, a check costs 1 in the warm-up and 2.5 after it.
    const double cost = (steps < 1500 ? 2 : 4) + 2.5 * static_cast<double>(checked.size());
    EXPECT_LT(cost, 0.02 * static_cast<double>(std::max<int64_t>(steps, 250)));
  }
}

TEST(Settings, ANamedToleranceOrDensityKeepsItsRule) {
  EXPECT_EQ(ApplySettings({}, {}, 100).rule, BudgetRule::kGradient);
  EXPECT_EQ(ApplySettings({}, {{"tolerance", "0.05"}}, 100).rule, BudgetRule::kError);
  EXPECT_EQ(ApplySettings({}, {{"density", "0.05"}}, 100).rule, BudgetRule::kBudget);
  EXPECT_THROW(ApplySettings({}, {{"density", "0.05"}, {"gradient_cosine", "0.99"}}, 100),
               c10::Error);
}

TEST(Allotment, BuysAccuracyOnlyWhereItIsCheap) {
  Options options = {.heads = 12, .max_tokens = 32768};
  const std::vector<HeadProfile> profiles(12, {.seen = true});
  const auto density = [&](BudgetRule rule, double error_at_two_percent) {
    KeptCurve curve;
    for (int point = 0; point < KeptCurve::kPoints; ++point) {
      curve.kept[point] =
          1 - std::pow(error_at_two_percent * 0.02 / KeptCurve::PointDensity(point), 2);
    }
    options.rule = rule;
    const std::vector<HeadBudget> budgets =
        Allot(options, {profiles, std::vector(12, curve)}, {{32768, 128}, 0.05});
    double sum = 0;
    for (const HeadBudget& budget : budgets) sum += budget.density;
    return sum / 12;
  };
  EXPECT_GT(density(BudgetRule::kGradient, 0.05), 1.5 * density(BudgetRule::kError, 0.05));
  EXPECT_LT(density(BudgetRule::kGradient, 0.05), density(BudgetRule::kError, 0.05) + 0.025);
  EXPECT_EQ(density(BudgetRule::kGradient, 0.9), density(BudgetRule::kError, 0.9));
}

TEST(GradientSketch, KeepsTheCosineOfGradientsLargerThanItself) {
  const auto generator = at::detail::createCPUGenerator(1);
  for (const int64_t rows : {int64_t{3}, 3 * kSketchElements / 1024 + 5}) {
    // Equal rows, as in a gradient of low rank, would defeat a sketch that merely folded them.
    const at::Tensor first = at::randn({1, 1024}, generator).repeat({rows, 1});
    const at::Tensor second = first + 0.3 * at::randn({rows, 1024}, generator);
    const auto sketch = [](const at::Tensor& gradient) {
      return SketchGradient(gradient.tensor_split(3)).to(at::kDouble);
    };
    const auto cosine = [](const at::Tensor& a, const at::Tensor& b) {
      return at::cosine_similarity(a.flatten().to(at::kDouble), b.flatten().to(at::kDouble), 0)
          .item<double>();
    };
    EXPECT_LE(sketch(first).numel(), kSketchElements);
    EXPECT_NEAR(cosine(sketch(first), sketch(second)), cosine(first, second),
                rows == 3 ? 1e-12 : 1e-3);
  }
}

}  // namespace
}  // namespace dsv::sparsity
