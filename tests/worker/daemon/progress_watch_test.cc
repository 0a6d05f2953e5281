#include "worker/daemon/ranks/progress_watch.h"

#include <gtest/gtest.h>
#include <unistd.h>

namespace dsv::daemon {
namespace {

using Health = ProgressWatch::Health;

class ProgressWatchTest : public ::testing::Test {
 protected:
  ProgressWatchTest() {
    for (int step = 0; step < 5; ++step) watch_.RecordProgress(v1::ACTIVITY_TRAINING);
  }

  // The health after `seconds` in `state`, using `share` of a core.
  Health Spend(int seconds, char state, double share) {
    Health health = Health::kWell;
    for (int second = 0; second < seconds; ++second) {
      cpu_time_ += absl::Seconds(share);
      health = watch_.Check(absl::Seconds(1), {state, cpu_time_});
    }
    return health;
  }

  ProgressWatch watch_{{.silence = absl::Seconds(7), .hang = absl::Seconds(300)}};
  absl::Duration cpu_time_;
};

TEST_F(ProgressWatchTest, ARankAsleepInAStepIsSoonOverdue) {
  EXPECT_EQ(Spend(6, 'S', 0.01), Health::kWell);
  EXPECT_EQ(Spend(1, 'S', 0.01), Health::kOverdue);
}

TEST_F(ProgressWatchTest, ABusyOrStarvedRankGetsTheLongAllowance) {
  EXPECT_EQ(Spend(100, 'S', 1), Health::kWell);
  EXPECT_EQ(Spend(100, 'R', 0), Health::kWell);
  EXPECT_EQ(Spend(99, 'D', 0), Health::kWell);
  EXPECT_EQ(Spend(1, 'R', 1), Health::kOverdue);
}

TEST_F(ProgressWatchTest, SleepingIsNormalOutsideTraining) {
  watch_.RecordProgress(v1::ACTIVITY_SAMPLING);
  EXPECT_EQ(Spend(299, 'S', 0), Health::kWell);
}

TEST_F(ProgressWatchTest, APauseThatEndedRaisesTheAllowance) {
  Spend(5, 'S', 0);
  watch_.RecordProgress(v1::ACTIVITY_TRAINING);
  EXPECT_EQ(Spend(49, 'S', 0), Health::kWell);
  EXPECT_EQ(Spend(1, 'S', 0), Health::kOverdue);
}

TEST_F(ProgressWatchTest, AStoppedRankIsFrozenButAThrottledOneIsNot) {
  EXPECT_EQ(Spend(60, 'T', 0.3), Health::kWell);
  EXPECT_EQ(Spend(7, 'T', 0), Health::kFrozen);
}

TEST_F(ProgressWatchTest, ARankThatSpinsIsSlowAfterAFewStepTimes) {
  for (int step = 1; step <= 3; ++step) {
    EXPECT_EQ(Spend(10, 'R', 1), Health::kWell);
    watch_.RecordProgress(v1::ACTIVITY_TRAINING, step);
  }
  EXPECT_EQ(Spend(39, 'R', 1), Health::kWell);
  EXPECT_EQ(Spend(1, 'R', 1), Health::kSlow);
  EXPECT_EQ(Spend(1, 'D', 0), Health::kWell);
}

TEST_F(ProgressWatchTest, BytesThatMoveAreProgress) {
  watch_.RecordProgress(v1::ACTIVITY_LOADING);
  for (int64_t second = 0; second < 1000; ++second) {
    ASSERT_EQ(watch_.Check(absl::Seconds(1), {'D', {}, second * 100'000}), Health::kWell);
  }
  EXPECT_EQ(Spend(300, 'D', 0), Health::kOverdue);
}

TEST_F(ProgressWatchTest, ASuspendedMachineIsNoHang) {
  EXPECT_EQ(watch_.Check(absl::Hours(8), {'S'}), Health::kWell);
}

TEST(SampleProcessTest, ReadsThisProcess) {
  while (clock() < CLOCKS_PER_SEC / 20) {
  }
  const ProcessSample sample = SampleProcess(getpid()).value();
  EXPECT_EQ(sample.state, 'R');
  EXPECT_GE(sample.cpu_time, absl::Milliseconds(30));
}

}  // namespace
}  // namespace dsv::daemon
