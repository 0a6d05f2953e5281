#include "attention/sparsity/budgeting/gradient_checks.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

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
using Model = std::function<double(ClipKind, double error)>;

struct Outcome {
  double missed = 0;  // The share of the sparse steps below the target.
  double mean_cosine = 0;
  int sparse_checks = 0;
  double target = 0;
  double least_tolerance = 1;  // In the sparse stage.
};

// Runs the checks of a default job of 1,000 steps, whose clips scatter about the model as real
// footage does.
Outcome Simulate(const Model& model, uint64_t seed, double rounding_loss = 0,
                 double rounding_scatter = 1e-12) {
  constexpr int kSteps = 1000;
  const Options options = ApplySettings({}, {{"inference", "sparse"}}, kSteps);
  GradientChecks checks(options);
  Stages stages;
  std::mt19937_64 random(seed);
  std::lognormal_distribution<double> scatter(0, 0.7);
  std::lognormal_distribution<double> rounding(0, rounding_scatter);
  Outcome outcome;
  for (; stages.steps_done < kSteps; ++stages.steps_done) {
    const ClipKind kind = {static_cast<int>(random() % 2),
                           static_cast<int>(random() % kNoiseBands)};
    const double error = checks.Tolerance(stages, kind);
    const double loss = (checks.MeasuresRounding() ? 0 : model(kind, error)) * scatter(random);
    const double cosine = 1 - loss - std::min(0.5, rounding_loss * rounding(random));
    if (stages.warmed_up) {
      outcome.missed += cosine < checks.Target() ? 1 : 0;
      outcome.mean_cosine += cosine;
      outcome.least_tolerance = std::min(outcome.least_tolerance, error);
    }
    if (checks.Due(stages, /*step_speedup=*/2.5)) {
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
    const Model model = [loss = loss_at_a_tenth, power = exponent](ClipKind kind, double error) {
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
    // The budgets aim for a mean of 0.98, at which most of these clips reach the target of 0.97.
    EXPECT_LT(mean.missed, 0.25);
    EXPECT_GT(mean.mean_cosine, 0.975);
    EXPECT_LT(mean.mean_cosine, 0.99) << "keys are being wasted";
    EXPECT_LE(mean.sparse_checks, 7 * kSeeds);
  }
}

TEST(GradientChecks, AllowForWhatRoundingAloneDoes) {
  const Model model = [](ClipKind, double error) { return 5 * error * error; };
  EXPECT_EQ(Simulate(model, 1).target, kUsualGradientCosine);
  const Outcome outcome = Simulate(model, 1, /*rounding_loss=*/0.05);
  EXPECT_NEAR(outcome.target, 0.935, 1e-9);
  EXPECT_LT(outcome.missed, 0.1);
}

TEST(GradientChecks, RoundingThatRuinsSomeClipsSeldomDrivesARunDenseAndNeverLoosensIt) {
  // These figures are like V-JEPA 2's in bf16, where every key gives a mean cosine of about 0.98.
  const Model model = [](ClipKind, double error) { return 0.05 * std::pow(error / 0.1, 1.7); };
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

TEST(GradientChecks, TheFirstRestOnSeveralProfilesAndNoneOfUntrainedPredictors) {
  const Options options = ApplySettings({}, {}, 1000);
  int profiles = 0;
  Stages stages;
  for (; !GradientChecks(options).Due(stages, /*step_speedup=*/2); ++stages.stage_steps) {
    const Pace pace = stages.PaceOf(options, /*overshoots=*/false);
    if (stages.stage_steps % pace.profile_every != 0) continue;
    profiles = pace.error_decay == 0 ? 1 : profiles + 1;
    EXPECT_EQ(pace.error_decay == 0, stages.stage_steps == 4);
  }
  EXPECT_EQ(stages.stage_steps, 8);
  EXPECT_EQ(profiles, 4);
}

TEST(GradientChecks, ALongRunChecksAgainSoonAfterItsWarmUp) {
  const auto checked_steps = [](int64_t steps) {
    const Options options = ApplySettings({}, {}, steps);
    GradientChecks checks(options);
    Stages stages = {.warmed_up = true};
    std::vector<int64_t> checked;
    for (; stages.stage_steps < 200; ++stages.stage_steps, checks.EndStep()) {
      if (!checks.Due(stages, /*step_speedup=*/2.5)) continue;
      checks.Add(stages, {1}, /*error=*/0.05, /*cosine=*/0.99);
      checked.push_back(stages.stage_steps);
    }
    return checked;
  };
  EXPECT_THAT(checked_steps(250), testing::ElementsAre(0, 1, 65));
  EXPECT_THAT(checked_steps(1000), testing::ElementsAre(0, 1, 2, 3, 19, 76));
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
