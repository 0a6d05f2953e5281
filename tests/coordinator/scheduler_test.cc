#include "coordinator/scheduling/scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace dsv::coordinator {
namespace {

using Phase = Demand::Phase;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

Node Gpus(int slots, int free, int64_t memory = 80) {
  return {v1::DEVICE_KIND_GPU, memory, slots, free};
}

Demand Wanting(int ranks, Phase phase = Phase::kWaiting) {
  return {.phase = phase, .kind = v1::DEVICE_KIND_GPU, .min_ranks = ranks, .max_ranks = ranks};
}

Demand Holding(const std::vector<int>& nodes, Phase phase = Phase::kRunning) {
  Demand job = Wanting(static_cast<int>(nodes.size()), phase);
  job.ranks = job.max_ranks;
  job.nodes = nodes;
  return job;
}

TEST(SchedulerTest, PacksAGroupIntoTheTightestNodeThatHoldsIt) {
  const Schedule schedule = MakeSchedule({Gpus(8, 8), Gpus(8, 2), Gpus(8, 4)}, {Wanting(3)});
  EXPECT_THAT(schedule.starts, ElementsAre(FieldsAre(0, ElementsAre(2, 2, 2))));
}

TEST(SchedulerTest, SpreadsALargeGroupOverAsFewNodesAsItCan) {
  const Schedule schedule =
      MakeSchedule({Gpus(4, 1), Gpus(4, 3), Gpus(4, 4), Gpus(4, 2)}, {Wanting(6)});
  EXPECT_THAT(schedule.starts, ElementsAre(FieldsAre(0, ElementsAre(2, 2, 2, 2, 3, 3))));
}

TEST(SchedulerTest, KeepsEachContextParallelGroupOnOneNode) {
  Demand job = Wanting(4);
  job.groups = 2;
  const Schedule schedule = MakeSchedule({Gpus(3, 3), Gpus(3, 3)}, {job});
  EXPECT_THAT(schedule.starts, ElementsAre(FieldsAre(0, ElementsAre(0, 0, 1, 1))));
}

TEST(SchedulerTest, DividesATensorParallelGroupOnlyIfNoNodeHoldsIt) {
  Demand job = Wanting(6);
  job.tensor_ranks = 2;
  EXPECT_THAT(MakeSchedule({Gpus(3, 3), Gpus(3, 3), Gpus(2, 2)}, {job}).starts,
              ElementsAre(FieldsAre(0, ElementsAre(0, 0, 1, 1, 2, 2))));
  EXPECT_THAT(MakeSchedule({Gpus(3, 3), Gpus(3, 3)}, {job}).starts,
              ElementsAre(FieldsAre(0, ElementsAre(0, 0, 1, 1, 0, 1))));
}

TEST(SchedulerTest, AUsersJobsStartGrowAndPreemptOnlyWithinTheirQuota) {
  const auto limited = [](Demand job, int max_ranks = 0) {
    job.quota = {"a", 4};
    job.max_ranks = std::max(job.max_ranks, max_ranks);
    job.may_grow = true;
    return job;
  };
  Schedule schedule = MakeSchedule({Gpus(9, 8)}, {limited(Holding({0})), limited(Wanting(1), 8),
                                                  limited(Wanting(1)), Wanting(2)});
  EXPECT_THAT(schedule.starts,
              ElementsAre(FieldsAre(1, ElementsAre(0, 0, 0)), FieldsAre(3, ElementsAre(0, 0))));
  EXPECT_THAT(schedule.waits, ElementsAre(FieldsAre(2, Wait{Wait::Cause::kQuota, 4})));
  EXPECT_THAT(MakeSchedule({Gpus(8, 4)}, {limited(Holding({0, 0, 0, 0}), 8)}).growths, IsEmpty());
  schedule = MakeSchedule({Gpus(6, 0)}, {limited(Wanting(3)), limited(Wanting(3)),
                                         Holding({0, 0, 0}), Holding({0, 0, 0})});
  EXPECT_THAT(schedule.preemptions, ElementsAre(FieldsAre(3, 0)));
}

TEST(SchedulerTest, AJobTooLargeForTheClusterHoldsNobodyUp) {
  Demand hungry = Wanting(2);
  hungry.rank_memory_bytes = 50;
  const Node cpus{v1::DEVICE_KIND_CPU, 100, 4, 4};
  const Schedule schedule = MakeSchedule({Gpus(4, 4, 40), Gpus(1, 1), cpus}, {hungry, Wanting(5)});
  EXPECT_THAT(schedule.waits, ElementsAre(FieldsAre(0, Wait{Wait::Cause::kTooFewSlots, 1})));
  EXPECT_THAT(schedule.starts, ElementsAre(FieldsAre(1, ElementsAre(0, 0, 0, 0, 1))));
}

TEST(SchedulerTest, PreemptsOnlyWhatItNeedsAndKeepsTheRestForItself) {
  const Schedule schedule = MakeSchedule(
      {Gpus(6, 1)}, {Wanting(4), Holding({0}), Holding({0, 0, 0}), Holding({0}), Wanting(1)});
  EXPECT_THAT(schedule.preemptions, ElementsAre(FieldsAre(2, 0)));
  EXPECT_THAT(schedule.starts, IsEmpty());
}

TEST(SchedulerTest, NeverPreemptsInVainNorAJobThatGoesFirst) {
  const Schedule schedule =
      MakeSchedule({Gpus(4, 1)}, {Holding({0, 0}), Wanting(3), Holding({0}), Wanting(1)});
  EXPECT_THAT(schedule.preemptions, IsEmpty());
  EXPECT_THAT(schedule.waits, ElementsAre(FieldsAre(1, Wait{Wait::Cause::kBusy})));
  EXPECT_THAT(schedule.starts, ElementsAre(FieldsAre(3, ElementsAre(0))));
}

TEST(SchedulerTest, ARestartingJobKeepsItsSlots) {
  EXPECT_THAT(MakeSchedule({Gpus(2, 2)}, {Wanting(2, Phase::kDelayed), Wanting(1)}).starts,
              IsEmpty());
  const std::vector<Demand> jobs = {Holding({0}, Phase::kReturning), Wanting(2), Holding({0})};
  EXPECT_THAT(MakeSchedule({Gpus(2, 0)}, jobs).preemptions, IsEmpty());
}

TEST(SchedulerTest, AnElasticJobTakesWholeGroupsAndGrowsIntoWhatNobodyWants) {
  Demand job = Wanting(8);
  job.min_ranks = job.groups = job.rank_multiple = 2;
  EXPECT_THAT(MakeSchedule({Gpus(8, 5)}, {job}).starts,
              ElementsAre(FieldsAre(0, ElementsAre(0, 0, 0, 0))));

  job.phase = Phase::kRunning;
  job.ranks = 2;
  job.nodes = {0, 0};
  EXPECT_THAT(MakeSchedule({Gpus(4, 2)}, {job}).growths, IsEmpty());
  job.may_grow = true;
  EXPECT_THAT(MakeSchedule({Gpus(4, 2)}, {job}).growths, ElementsAre(0));
  EXPECT_THAT(MakeSchedule({Gpus(4, 2)}, {job, Wanting(1)}).growths, IsEmpty());
}

// Jobs keep arriving faster than they end. A job takes one round to stop.
TEST(SchedulerTest, NeverOverbooksAndNeverStarvesTheFirstJob) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<Node> nodes(1 + random() % 5);
    int capacity = 0;
    for (Node& node : nodes) {
      const int slots = static_cast<int>(1 + random() % 8);
      node = Gpus(slots, slots, 40 + 40 * static_cast<int>(random() % 2));
      capacity += slots;
    }
    std::vector<Demand> jobs;
    int first_has_waited = 0;
    for (int round = 0; round < 200; ++round) {
      jobs.push_back(Wanting(static_cast<int>(1 + random() % (round % 4 == 0 ? capacity : 1))));
      const Schedule schedule = MakeSchedule(nodes, jobs);
      for (Demand& job : jobs) {
        const bool ends = job.phase == Phase::kRunning && random() % 8 == 0;
        if (!ends && job.phase != Phase::kReturning) continue;
        for (const int node : job.nodes) ++nodes[node].free_slots;
        job = Wanting(job.max_ranks, ends ? Phase::kLeaving : Phase::kWaiting);
      }
      for (const auto& [index, placed] : schedule.starts) {
        ASSERT_EQ(std::ssize(placed), jobs[index].max_ranks);
        for (const int node : placed) ASSERT_GE(--nodes[node].free_slots, 0);
        jobs[index] = Holding(placed);
      }
      for (const auto& [victim, winner] : schedule.preemptions) {
        ASSERT_LT(winner, victim);
        if (jobs[victim].phase == Phase::kRunning) jobs[victim].phase = Phase::kReturning;
      }
      first_has_waited = jobs.front().phase == Phase::kWaiting ? first_has_waited + 1 : 0;
      ASSERT_LE(first_has_waited, 3);
      std::erase_if(jobs, [](const Demand& job) { return job.phase == Phase::kLeaving; });
    }
  }
}

TEST(SchedulerTest, SpreadsALinkTestOverFreeNodesAndPreemptsNothing) {
  const Demand test = {.min_ranks = 2, .max_ranks = 2, .one_rank_a_node = true};
  const Demand running = {.phase = Demand::Phase::kRunning, .ranks = 1, .nodes = {1}};
  const Node roomy = {.slots = 4, .free_slots = 4};
  const Node busy = {.slots = 1};
  const Schedule spread = MakeSchedule({roomy, busy, roomy}, {test, running});
  ASSERT_EQ(spread.starts.size(), 1U);
  EXPECT_EQ(spread.starts[0].nodes, (std::vector{0, 2}));

  const Schedule waiting = MakeSchedule({roomy, busy}, {test, running});
  EXPECT_TRUE(waiting.starts.empty());
  EXPECT_TRUE(waiting.preemptions.empty());
}

}  // namespace
}  // namespace dsv::coordinator
