#include "attention/sparsity/controller.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "attention/sparsity/settings.h"
#include "kernels/selection.h"
#include "tests/attention/sparsity/structured_heads.h"

namespace dsv::sparsity {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;

constexpr TokenGrid kGrid = {7, 9, 11};

Options MakeOptions(Selector selector) {
  return {.heads = 3,
          .head_dim = 48,
          .max_tokens = kGrid.tokens(),
          .density = 0.2,
          .dense_above = 0.6,
          .selector = selector,
          .group_size = 32,
          .min_dense_steps = 1,
          .max_dense_steps = 200};
}

Rows MakeRows(int64_t step, bool mirrored = false) {
  return StructuredRows(kGrid, 1, 3, 48, step, mirrored);
}

StepOutcome Step(Controller& controller, int64_t step, const Rows& rows,
                 const std::vector<double>& noise_levels = {}) {
  const auto as_input = [&](const at::Tensor& tensor) {
    return tensor.to(controller.options().device, controller.options().dtype).transpose(1, 2);
  };
  controller.BeginStep(step);
  controller.Observe(
      0, 0, {as_input(rows.query), as_input(rows.key), as_input(rows.value), kGrid, noise_levels});
  return controller.EndStep();
}

double MeanDensity(const Controller& controller, int band = kAnyNoise) {
  double total = 0;
  for (const int64_t count : controller.KeyCounts(0, kGrid.tokens(), band)) {
    total += controller.Geometry(kGrid.tokens()).Density(count);
  }
  return total / 3;
}

void CheckLearning(const Options& options) {
  Controller controller(options);
  std::vector<double> losses;
  int64_t step = 0;
  while (!controller.sparse()) {
    EXPECT_THAT(controller.KeyCounts(0, kGrid.tokens()), Each(kDenseHead));
    ++step;
    const StepOutcome outcome = Step(controller, step, MakeRows(step, /*mirrored=*/true));
    if (outcome.predictor_loss) losses.push_back(*outcome.predictor_loss);
  }
  EXPECT_LT(step, options.max_dense_steps) << "it should be ready before the cap";
  EXPECT_LT(losses.back(), losses.front() / 4);

  const std::vector<HeadProfile>& heads = controller.profiler().heads();
  EXPECT_LT(heads[0].sparsity, 0.3);
  EXPECT_GT(heads[2].sparsity, 0.8);
  EXPECT_GT(heads[2].curve.At(0.25), 0.7);
  EXPECT_LT(controller.budgets()[0].density, controller.budgets()[1].density);
  EXPECT_LE(MeanDensity(controller), 0.2);
  EXPECT_GT(MeanDensity(controller), 0.195);
}

TEST(Controller, LearnsKeysThatAreFarAwayAndThenGoesSparse) {
  Options options = MakeOptions(Selector::kLowRank);
  options.min_dense_steps = 20;
  CheckLearning(options);
  options.predictor_loss = PredictorLoss::kCosine;
  CheckLearning(options);
  options.grouping = Grouping::kContent;
  CheckLearning(options);
}

TEST(Controller, APredictorAsWideAsItsHeadStaysExact) {
  Options options = MakeOptions(Selector::kLowRank);
  options.head_dim = Predictor::kRank;
  Controller controller(options);
  const at::Tensor weight = controller.State().at("predictor.weight");
  Step(controller, 1, StructuredRows(kGrid, 1, 3, Predictor::kRank, 1));
  EXPECT_TRUE(controller.State().at("predictor.weight").equal(weight));
  EXPECT_TRUE(controller.sparse());
}

TEST(ControllerOnGpu, LearnsInBfloat16) {
  if (!at::hasCUDA()) GTEST_SKIP() << "there is no GPU";
  Options options = MakeOptions(Selector::kLowRank);
  options.min_dense_steps = 20;
  options.device = at::Device(at::kCUDA, 0);
  options.dtype = at::kBFloat16;
  CheckLearning(options);
  options.grouping = Grouping::kContent;
  CheckLearning(options);
}

TEST(Controller, TheDenseStageKeepsToItsBounds) {
  const auto dense_steps = [](Selector selector, int64_t least, int64_t most) {
    Options options = MakeOptions(selector);
    options.min_dense_steps = least;
    options.max_dense_steps = most;
    Controller controller(options);
    int64_t step = 0;
    for (; !controller.sparse(); ++step) Step(controller, step + 1, MakeRows(step, true));
    EXPECT_NEAR(MeanDensity(controller), 0.2, 0.005);
    return step;
  };
  EXPECT_EQ(dense_steps(Selector::kWindow, 1, 100), 1);
  EXPECT_EQ(dense_steps(Selector::kFullRank, 4, 100), 4);
  EXPECT_EQ(dense_steps(Selector::kLowRank, 20, 3), 3);
  EXPECT_EQ(dense_steps(Selector::kLowRank, 20, 0), 0);
}

TEST(Controller, DensityRampsDownToItsTarget) {
  Options options = MakeOptions(Selector::kFullRank);
  options.ramp_steps = 10;
  options.dense_above = 1;
  Controller controller(options);
  std::vector<double> densities;
  for (int64_t step = 1; step <= 11; ++step) {
    const bool announced = Step(controller, step, MakeRows(step)).heads_changed;
    const double density = MeanDensity(controller);
    EXPECT_TRUE(announced || density == densities.back());
    densities.push_back(density);
  }
  EXPECT_TRUE(std::ranges::is_sorted(densities, std::greater()));
  EXPECT_GT(densities.front(), 0.75);
  EXPECT_NEAR(densities.back(), 0.2, 0.005);
}

TEST(Controller, TheMassRuleAndTheFloorSendADiffuseHeadDense) {
  Options by_mass = MakeOptions(Selector::kFullRank);
  by_mass.rule = BudgetRule::kMass;
  Options with_floor = MakeOptions(Selector::kFullRank);
  with_floor.min_kept_mass = 0.5;
  for (const Options& options : {by_mass, with_floor}) {
    Controller controller(options);
    Step(controller, 1, MakeRows(1));
    EXPECT_TRUE(controller.budgets()[0].dense);
    ASSERT_FALSE(controller.budgets()[2].dense);
    const double kept = controller.budgets()[2].Kept(controller.profiler().heads()[2].curve);
    EXPECT_GE(kept, options.rule == BudgetRule::kMass ? 0.9 - 1e-9 : 0.5);
  }
}

// What a user gets who names a tolerance, and how soon to go sparse.
Options WithTolerance(Settings settings = {}) {
  settings.insert({"tolerance", "0.1"});
  settings.insert({{"max_dense_steps", "1"}, {"ramp_steps", "0"}, {"dense_above", "0.8"}});
  return ApplySettings({.heads = 3, .head_dim = 16, .max_tokens = kGrid.tokens()}, settings, 100);
}

// Every head attends to a few nearby keys.
Rows SharpRows(int64_t seed) {
  Rows rows = StructuredRows(kGrid, 1, 3, 16, seed);
  for (at::Tensor* side : {&rows.query, &rows.key})
    *side = side->narrow(2, 2, 1).repeat({1, 1, 3, 1}) * 1.5;
  return rows;
}

// Attention is spread unevenly over keys that have nothing in common.
Rows HardRows(int64_t seed) {
  Rows rows = StructuredRows(kGrid, 1, 3, 16, seed);
  rows.query = rows.output_gradient;
  rows.key = StructuredRows(kGrid, 1, 3, 16, seed + 1000).output_gradient;
  return rows;
}

TEST(Controller, UnderAToleranceHardHeadsGetMoreKeysThanSharpOnes) {
  Controller sharp(WithTolerance({{"ramp_steps", "60"}}));
  Controller hard(WithTolerance({{"ramp_steps", "60"}}));
  // The last is the first check after the ramp.
  for (int64_t step = 1; step <= 66; ++step) {
    Step(sharp, step, SharpRows(step));
    Step(hard, step, HardRows(step));
  }
  EXPECT_LT(MeanDensity(sharp), 0.3);
  EXPECT_GT(MeanDensity(hard), 0.8);
  EXPECT_NEAR(sharp.error().value(), sharp.options().tolerance, 0.5 * sharp.options().tolerance);
  EXPECT_LT(hard.error().value(), 1.5 * hard.options().tolerance);
}

TEST(Controller, ChecksOftenUntilItHasCaughtUpWithAModelThatChanged) {
  Controller controller(WithTolerance({{"inference", "sparse"}, {"ramp_steps", "40"}}));
  std::vector<int64_t> checks;
  for (int64_t step = 1; step <= 194; ++step) {
    const bool changed =
        Step(controller, step, step <= 60 ? SharpRows(step) : HardRows(step)).heads_changed;
    if (step > 60 && changed) checks.push_back(step);
  }
  ASSERT_GE(checks.size(), 2U);
  EXPECT_EQ(checks[1] - checks[0], 8);
  EXPECT_GT(checks.back() - checks[checks.size() - 2], 8);
  EXPECT_LT(controller.error().value(), 1.5 * controller.options().tolerance);
}

TEST(Controller, ANamedDensityHoldsWhateverTheErrorAndReportsIt) {
  Controller controller(WithTolerance({{"density", "0.2"}}));
  for (int64_t step = 1; step <= 2; ++step) Step(controller, step, HardRows(step));
  EXPECT_NEAR(MeanDensity(controller), 0.2, 0.005);
  EXPECT_GT(controller.error().value(), 0.5);
}

TEST(Controller, EachNoiseLevelGetsTheDensityThatItNeeds) {
  Controller controller(WithTolerance({{"max_dense_steps", "2"}, {"min_dense_steps", "2"}}));
  Step(controller, 1, HardRows(1), {0.95});
  Step(controller, 2, SharpRows(2), {0.1});
  EXPECT_GT(MeanDensity(controller, NoiseBand(0.95)),
            MeanDensity(controller, NoiseBand(0.1)) + 0.1);
}

TEST(Controller, ANoiseLevelsDensityDoesNotDependOnTheScaleOfAnothersOutputs) {
  const auto hard_density = [](double sharp_scale) {
    Controller controller(WithTolerance({{"max_dense_steps", "2"}, {"min_dense_steps", "2"}}));
    Step(controller, 1, HardRows(1), {0.95});
    const Rows sharp = SharpRows(2);
    sharp.value.mul_(sharp_scale);
    Step(controller, 2, sharp, {0.1});
    return MeanDensity(controller, NoiseBand(0.95));
  };
  EXPECT_GT(hard_density(128), 0.7);
  EXPECT_EQ(hard_density(128), hard_density(1));
}

TEST(Controller, EachSizeOfClipIsHeldToTheTolerance) {
  constexpr TokenGrid kLarge = {8, 16, 16};
  constexpr TokenGrid kSmall = {8, 8, 8};
  Options options = WithTolerance({{"tolerance", "0.2"}, {"group_size", "32"}});
  options.max_tokens = kLarge.tokens();
  Controller controller(options);
  const auto step = [&](int64_t number, const std::vector<TokenGrid>& grids) {
    controller.BeginStep(number);
    for (const TokenGrid& grid : grids) {
      const Rows rows = StructuredRows(grid, 1, 3, 16, number);
      const auto input = [](const at::Tensor& rows) { return rows.to(at::kFloat).transpose(1, 2); };
      controller.Observe(0, 0, {input(rows.query), input(rows.key), input(rows.value), grid});
    }
    controller.EndStep();
  };
  step(1, {kLarge});
  EXPECT_THAT(controller.KeyCounts(0, kSmall.tokens()), Each(kDenseHead)) << "until it is profiled";
  step(2, {kLarge, kSmall});
  EXPECT_THAT(controller.KeyCounts(0, kSmall.tokens()), Contains(testing::Ne(kDenseHead)));
  for (int64_t number = 3; number <= 18; ++number) step(number, {kSmall});
  EXPECT_NEAR(controller.error().value(), 0.2, 0.07);
}

TEST(Controller, BlocksThatAreNeverCalledChangeNoBudget) {
  const auto density_with = [](int64_t blocks, const Settings& settings) {
    Options options = WithTolerance(settings);
    options.blocks = blocks;
    Controller controller(options);
    for (int64_t step = 1; step <= 2; ++step) Step(controller, step, SharpRows(step));
    return std::pair(MeanDensity(controller), controller.error().value());
  };
  for (const Settings& settings : {Settings{}, Settings{{"density", "0.2"}}}) {
    const auto [density, error] = density_with(30, settings);
    EXPECT_NEAR(density, density_with(1, settings).first, 0.02);
    EXPECT_NEAR(error, density_with(1, settings).second, 0.03);
  }
}

TEST(Controller, EndsDenseUnlessTheWeightsWillRunSparse) {
  for (const std::string inference : {"dense", "sparse"}) {
    const Options options = WithTolerance({{"inference", inference}});
    Controller controller(options);
    for (int64_t step = 1; step <= 100; ++step) {
      const bool finishing = inference == "dense" && step > 90;
      EXPECT_EQ(controller.sparse(), step > 1 && !finishing) << step;
      EXPECT_EQ(MeanDensity(controller) < 1, controller.sparse()) << step;
      const StepOutcome outcome = Step(controller, step, SharpRows(1));
      EXPECT_EQ(controller.finish_steps_done(), finishing ? step - 90 : 0);
      EXPECT_TRUE(outcome.heads_changed || step != 90 || inference == "sparse");
    }
    Controller resumed(options);
    resumed.LoadState(controller.State());
    EXPECT_EQ(Step(resumed, 101, SharpRows(1)).warnings.size(), inference == "dense" ? 1U : 0U);
    EXPECT_EQ(resumed.sparse(), inference == "sparse");
  }
}

TEST(Controller, ByDefaultOnlyTheForwardPassesOfTheFinishAreDense) {
  for (const Settings& named :
       {Settings{}, Settings{{"dense_finish_steps", "3"}}, Settings{{"exact_forward", "false"}}}) {
    Settings settings = named;
    settings["rule"] = "gradient";
    Options options = WithTolerance(settings);
    options.dense_finish->first_step = 28;
    options.dense_finish->last_step = 30;
    Controller controller(options);
    int notes = 0;
    for (int64_t step = 1; step <= 31; ++step) {
      EXPECT_EQ(controller.sparse(), step > 1 && step <= (named.empty() ? 30 : 27)) << step;
      EXPECT_EQ(controller.exact_forward(), step >= 28) << step;
      const StepOutcome outcome = Step(controller, step, SharpRows(1));
      if (step > 1) notes += static_cast<int>(outcome.notes.size());
    }
    EXPECT_EQ(notes, 1);
  }
}

TEST(Controller, ASparseStateKeepsItsGroupingUnlessAnotherIsNamed) {
  Controller trunk(WithTolerance({{"grouping", "position"}}));
  Step(trunk, 1, SharpRows(1));
  Controller open(WithTolerance());
  open.LoadState(trunk.State());
  EXPECT_EQ(open.grouping(), Grouping::kPosition);
  EXPECT_EQ(open.budgets(), trunk.budgets());
  Controller named(WithTolerance({{"grouping", "content"}}));
  named.LoadState(trunk.State());
  EXPECT_EQ(named.grouping(), Grouping::kContent);
  EXPECT_EQ(MeanDensity(named), 1) << "until its errors are measured";
}

TEST(Controller, SmallClipsRunDenseAndTheLeastDensityIsOwnTokensOnly) {
  Options options = MakeOptions(Selector::kWindow);
  options.density = 1e-6;
  options.tail = false;
  Controller controller(options);
  Step(controller, 1, MakeRows(1));
  EXPECT_THAT(controller.KeyCounts(0, 45), Each(kDenseHead));
  const at::Tensor selection =
      controller
          .Select({0, {1}}, {at::zeros({1, 1, kGrid.tokens(), 48})}, at::Tensor(), kGrid,
                  controller.KeyCounts(0, kGrid.tokens()))
          .selection;
  const at::Tensor own = at::arange(kGrid.tokens()).floor_divide(32) == at::arange(21).unsqueeze(1);
  EXPECT_TRUE(
      kernels::UnpackSelection(selection, kGrid.tokens())[0][0].narrow(0, 0, 21).equal(own));
}

TEST(Controller, WarnsOnceWhenKeptMassFalls) {
  Controller controller(MakeOptions(Selector::kWindow));
  const Rows near = MakeRows(1);
  const Rows far = MakeRows(1, /*mirrored=*/true);
  std::vector<std::string> warnings;
  for (int64_t step = 1; step <= 70; ++step) {
    const StepOutcome outcome = Step(controller, step, step <= 20 ? near : far);
    EXPECT_TRUE(step > 20 || outcome.warnings.empty());
    warnings.insert(warnings.end(), outcome.warnings.begin(), outcome.warnings.end());
  }
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("fell from")));
}

TEST(Controller, WarnsIfSparseAttentionCannotPay) {
  Options options = MakeOptions(Selector::kWindow);
  options.dense_above = 0.01;
  Controller controller(options);
  Step(controller, 1, MakeRows(1));
  EXPECT_THAT(Step(controller, 2, MakeRows(2)).warnings, Contains(HasSubstr("stays dense")));
  EXPECT_THAT(controller.KeyCounts(0, kGrid.tokens()), Each(kDenseHead));
}

TEST(Controller, HalvesGroupsOnlyIfThatKeepsMoreMass) {
  Options options = MakeOptions(Selector::kFullRank);
  options.group_size = 128;
  options.group_size_is_default = options.may_halve_groups = true;
  options.density = 0.25;
  Controller sharp(options);
  Step(sharp, 1, MakeRows(1, /*mirrored=*/true));
  EXPECT_EQ(sharp.group_size(), 64);
  Controller resumed(options);
  resumed.LoadState(sharp.State());
  EXPECT_EQ(resumed.group_size(), 64);
  EXPECT_EQ(resumed.budgets(), sharp.budgets());

  Controller diffuse(options);
  Rows rows = MakeRows(1);
  rows.query.mul_(0.001);
  Step(diffuse, 1, rows);
  EXPECT_EQ(diffuse.group_size(), 128);
}

TEST(Controller, ResumingAtAnyStepEqualsAnUnbrokenRun) {
  Options options = MakeOptions(Selector::kLowRank);
  options.min_dense_steps = options.max_dense_steps = 7;
  options.ramp_steps = 5;
  Controller unbroken(options);
  for (int64_t step = 1; step <= 18; ++step) {
    Controller resumed(options);
    resumed.LoadState(unbroken.State());
    EXPECT_EQ(resumed.budgets(), unbroken.budgets()) << step;
    Step(unbroken, step, MakeRows(step));
    Step(resumed, step, MakeRows(step));
    const NamedTensors state = resumed.State();
    for (const auto& [name, tensor] : unbroken.State()) {
      EXPECT_TRUE(state.at(name).equal(tensor)) << name << " at step " << step;
    }
  }
}

TEST(Controller, ResumesUnderAnotherSelectorButNotInAnotherModel) {
  Controller trunk(MakeOptions(Selector::kLowRank));
  Step(trunk, 1, MakeRows(1, /*mirrored=*/true));
  Controller branch(MakeOptions(Selector::kWindow));
  branch.LoadState(trunk.State());
  EXPECT_EQ(branch.profiler().tokens(), 0);
  Step(branch, 2, MakeRows(2));
  EXPECT_TRUE(branch.sparse());
  trunk.LoadState(branch.State());
  EXPECT_FALSE(trunk.sparse());

  Options wider = MakeOptions(Selector::kLowRank);
  wider.heads = 4;
  EXPECT_THROW(Controller(wider).LoadState(trunk.State()), c10::Error);
  EXPECT_THROW(trunk.LoadState({}), c10::Error);
}

TEST(Controller, LeavesOutWhatIsNotFinite) {
  Controller controller(MakeOptions(Selector::kLowRank));
  const Rows rows = MakeRows(1);
  rows.key[0][5][1].fill_(NAN);
  Step(controller, 1, rows);
  for (const auto& [name, tensor] : controller.State()) {
    EXPECT_TRUE(tensor.isfinite().all().item<bool>()) << name;
  }
  EXPECT_EQ(controller.profiler().heads()[1].sparsity, 0);
  EXPECT_GT(controller.profiler().heads()[2].sparsity, 0.8);
}

TEST(Options, BadValuesAreNamed) {
  Options options;
  options.group_size = 48;
  EXPECT_THAT([&] { Controller{options}; },
              testing::ThrowsMessage<c10::Error>(HasSubstr("group_size is 48; allowed: 32")));
  options.density = NAN;
  EXPECT_THAT([&] { Controller{options}; },
              testing::ThrowsMessage<c10::Error>(HasSubstr("density is nan")));
}

}  // namespace
}  // namespace dsv::sparsity
