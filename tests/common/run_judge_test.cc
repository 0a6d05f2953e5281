#include "common/run/run_judge.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <random>

#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class RunJudgeTest : public ::testing::Test {
 protected:
  void Train(int steps, double loss) {
    for (int count = 0; count < steps; ++count) judge_.Add(Next(loss));
  }

  void Validate(double validation_loss, const std::string& set = "a") {
    v1::StepMetrics step = Next(0.5);
    step.set_validation_loss(validation_loss);
    step.set_validation_set(set);
    judge_.Add(step);
  }

  v1::StepMetrics Next(double loss) const {
    v1::StepMetrics step;
    step.set_step(judge_.last_step() + 1);
    step.set_loss(loss);
    step.set_skipped(std::isnan(loss));
    return step;
  }

  std::vector<Verdict> Judge(const std::vector<int64_t>& steps) const {
    std::vector<StoredCheckpoint> checkpoints;
    checkpoints.reserve(steps.size());
    for (const int64_t step : steps) checkpoints.push_back({.step = step});
    return judge_.Judge(checkpoints);
  }

  RunJudge judge_;
};

auto Sound(bool sound) { return Field(&Verdict::sound, sound); }
auto Best(bool best) { return Field(&Verdict::best, best); }

TEST_F(RunJudgeTest, NoiseAndOverfittingAreNoDivergence) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  std::lognormal_distribution<double> loss(std::log(0.1), 0.8);
  Train(1, 0.002);
  for (int step = 0; step < 100'000; ++step) {
    Train(1, loss(random));
    ASSERT_THAT(judge_.divergence(), IsEmpty());
  }
  for (const double validation_loss : {0.3, 0.1, 0.2, 0.5}) Validate(validation_loss);
  EXPECT_THAT(judge_.divergence(), IsEmpty());
  EXPECT_EQ(FindBest(Judge({100'002, 100'003, 100'004, 100'005})), 1);
}

TEST_F(RunJudgeTest, ATrainingLossThatStaysHighDivergesUntilItRecovers) {
  Train(100, 0.1);
  Train(4, 2);
  EXPECT_THAT(judge_.divergence(), IsEmpty());
  Train(1, 2);
  EXPECT_THAT(judge_.divergence(), HasSubstr("rose to 2 at step 105"));
  Train(100, 0.5);
  EXPECT_THAT(judge_.divergence(), HasSubstr("at step 105")) << "it is still five times as high";
  Train(50, 0.1);
  EXPECT_THAT(judge_.divergence(), IsEmpty());
  EXPECT_THAT(Judge({99, 100, 200, 252}),
              ElementsAre(Sound(true), Sound(false), Sound(false), Sound(true)));
}

TEST_F(RunJudgeTest, ATrainingLossFarAboveTheUntrainedModelsDiverges) {
  Train(100, 2);
  Train(5, 7);
  EXPECT_THAT(judge_.divergence(), HasSubstr("rose to 7 at step 105, from under 6"));
}

TEST_F(RunJudgeTest, OneExplodedLossOrFiveSkippedStepsDiverge) {
  Train(2, 0.5);
  Train(1, 24'650);
  EXPECT_THAT(judge_.divergence(), HasSubstr("at step 3"));
  Train(97, 0.5);
  Train(4, NAN);
  EXPECT_THAT(judge_.divergence(), IsEmpty());
  EXPECT_THAT(Judge({102}), ElementsAre(Sound(false)));
  Train(1, NAN);
  EXPECT_THAT(judge_.divergence(), HasSubstr("not finite"));
}

TEST_F(RunJudgeTest, ValidationIsComparedWithStepZeroAndWithItsLowest) {
  v1::StepMetrics first = Next(0.5);
  first.set_initial_validation_loss(0.57);
  judge_.Add(first);
  Validate(2);
  EXPECT_THAT(judge_.divergence(), HasSubstr("from 0.57 at step 0 to 2 at step 2"));
  EXPECT_EQ(FindBest(Judge({2})), std::nullopt);
  Validate(1);
  EXPECT_THAT(judge_.divergence(), HasSubstr("to 1 at step 3")) << "it has not yet recovered";
  Validate(0.1);
  Validate(1.5);
  EXPECT_THAT(judge_.divergence(), HasSubstr("from 0.1 at step 4"));
  Validate(NAN);
  EXPECT_THAT(Judge({4, 5, 6}), ElementsAre(Sound(true), Sound(false), Sound(false)));
}

TEST_F(RunJudgeTest, ARunThatExplodedAndEndsWorseThanItBeganHasNotRecovered) {
  v1::StepMetrics first = Next(1.5);
  first.set_initial_validation_loss(1.23);
  judge_.Add(first);
  Train(1, 1e7);
  Train(200, 1.5);
  Validate(1.46);
  EXPECT_THAT(judge_.divergence(), HasSubstr("from 1.23 at step 0 to 1.46"));
  Validate(1.2);
  EXPECT_THAT(judge_.divergence(), IsEmpty());
}

TEST_F(RunJudgeTest, LossesOfDifferentValidationSetsAreNotCompared) {
  Validate(0.01, "");
  Validate(0.02, "a");
  Validate(0.6, "b");
  Validate(0.5, "b");
  EXPECT_THAT(judge_.divergence(), IsEmpty());
  const std::vector<Verdict> verdicts = Judge({1, 2, 3, 4});
  EXPECT_THAT(verdicts, ElementsAre(Best(true), Best(false), Best(false), Best(true)));
  EXPECT_EQ(FindBest(verdicts), 3);
}

TEST_F(RunJudgeTest, ANegativeLossNeverDiverges) {
  Train(100, -3);
  Train(100, 5);
  EXPECT_THAT(judge_.divergence(), IsEmpty());
}

TEST_F(RunJudgeTest, ReadsWholeLinesAndPassesOverDamage) {
  const ScratchFolder run;
  ASSERT_TRUE(judge_.CatchUp(run.path()).ok());
  std::ofstream(run / "metrics.jsonl") << R"({"step":1,"loss":0.5,"validation_loss":0.5})" << "\r\n"
                                       << std::string(3 << 20, '\0') << "\n[1]\n"
                                       << R"({"step":"x"})" << '\n'
                                       << R"({"step":2,"loss":0.5,"validation_loss":nu)";
  ASSERT_TRUE(judge_.CatchUp(run.path()).ok());
  EXPECT_EQ(judge_.last_step(), 1);
  std::ofstream(run / "metrics.jsonl", std::ios::app) << "ll}\n";
  ASSERT_TRUE(judge_.CatchUp(run.path()).ok());
  EXPECT_THAT(judge_.divergence(), HasSubstr("not finite at step 2"));
}

}  // namespace
}  // namespace dsv
