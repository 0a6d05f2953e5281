#include "attention/execution/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "attention/execution/exchange_plan.h"
#include "attention/layout/rounds.h"
#include "attention/layout/search/search.h"
#include "attention/sparsity/density.h"
#include "tests/attention/layout/random_mask.h"
#include "tests/attention/ranks.h"

namespace dsv::attention {
namespace {

TEST(Schedule, HasTheRoundsThatTheCostModelPrices) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int most_rounds = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = 2 + static_cast<int>(random() % 11);
    layout::AttentionShape shape = {.head_dim = 128,
                                    .element_bytes = 2,
                                    .tokens = 2000 + static_cast<int64_t>(random() % 150'000),
                                    .group_size = 256};
    if (trial % 3 == 0) shape.SetMask(layout::RandomMask(random, /*longest_side=*/100));
    layout::Topology topology = {.links = layout::kGpuLinks};
    for (int rank = 0; rank < ranks; ++rank) topology.ranks.push_back({.node = rank / 4});
    layout::BlockLoad block;
    std::vector<int64_t> key_counts;
    for (size_t heads = 1 + random() % 30; heads > 0; --heads) {
      const auto percent = static_cast<int64_t>(random() % 8 * 5);
      key_counts.push_back(percent == 0 ? sparsity::kDenseHead : percent * shape.tokens / 100);
      block.push_back({percent == 0 ? 1 : percent / 100.0, percent == 0, {0.6, 0.4}});
    }
    const layout::CostModel model({shape, {3e-12, 3.5e-12, 3e-14, 1e-9, 5e-9}}, topology);
    const layout::BlockLayout items =
        (trial % 2 == 0 ? layout::BestLayout : layout::BestWholeHeadHybrid)(model, block).items;

    const std::vector<int> rounds = layout::RoundsOf(model, block, items);
    const Schedule schedule = MakeSchedule(
        items, key_counts, {.ranks = ranks, .video = model.groups().video(), .group_size = 256});
    ASSERT_EQ(std::ssize(schedule.rounds), std::ranges::max(rounds) + 1) << "trial " << trial;
    for (size_t i = 0; i < items.size(); ++i) {
      if (model.groups().Of(items[i]).size() == 0) continue;
      ASSERT_EQ(std::ranges::count(schedule.rounds[rounds[i]][items[i].rank].heads, items[i].head),
                1)
          << "trial " << trial << ", item " << i;
    }
    most_rounds = std::max<int>(most_rounds, schedule.rounds.size());
  }
  EXPECT_GT(most_rounds, 4);
}

TEST(ExchangePlans, GiveATaskRoomOnlyForTheKeysThatItSees) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    const Network network(job, at::kCPU);
    const std::vector<mask::TokenGrid> clip = {{4, 16, 16}};
    const mask::Mask video(clip, {.chunk_frames = {1}, .teacher_forcing = true});
    // The second rank takes the last noisy frame, which sees itself and three clean ones.
    const auto plan = ExchangePlans(network, /*tail=*/true)
                          .For(MakeSchedule({{0, 0, 0, 0.8, true}, {0, 1, 0.8, 1, true}},
                                            std::vector<int64_t>{256},
                                            {.ranks = 2, .video = video, .group_size = 256}),
                               /*batch=*/1);
    const int64_t keys = (job.rank() == 0 ? 7 : 4) * 256;
    EXPECT_EQ(plan->keys->plan.rounds[0].task_shape[0], keys);
    EXPECT_EQ(plan->features->plan.rounds[0].task_shape[0], keys);
    EXPECT_EQ(plan->tail->plan.rounds[0].task_shape[0], keys / 64);
  });
}

TEST(ExchangePlans, AreMadeOnceAndDoNotGrowWithTheClip) {
  OnRanks(3, at::kCPU, [](const ProcessGroup& job) {
    const Network network(job, at::kCPU, std::vector{0, 0, 1});
    ExchangePlans plans(network, /*tail=*/true);
    const auto plan = [&](int64_t tokens, int64_t key_count) {
      return plans.For(
          MakeSchedule(layout::UlyssesLayout(2, 3), std::vector{key_count, key_count},
                       {.ranks = 3, .video = mask::TokenGrid{.frames = tokens}, .group_size = 256}),
          /*batch=*/1);
    };
    EXPECT_EQ(plan(3000, 500), plan(3000, 700));
    EXPECT_NE(plan(3000, 500), plan(3001, 500));
    EXPECT_EQ(plan(3000, 500)->keys->runs.size(0), plan(3'000'000'000, 500)->keys->runs.size(0));
  });
}

}  // namespace
}  // namespace dsv::attention
