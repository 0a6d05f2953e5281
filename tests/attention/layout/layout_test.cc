#include "attention/layout/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "attention/layout/query_groups.h"
#include "tests/attention/layout/random_mask.h"

namespace dsv::layout {
namespace {

QueryGroups FullGroups(int64_t tokens, int64_t group_size) {
  return {mask::TokenGrid{.frames = tokens}, 0, group_size};
}

TEST(LayoutTest, FractionsRoundToTheNearestGroupWithHalvesUp) {
  const QueryGroups groups = FullGroups(70, 10);
  EXPECT_EQ(groups.GroupAt(0), 0);
  EXPECT_EQ(groups.GroupAt(0.49), 3);
  EXPECT_EQ(groups.GroupAt(0.5), 4);
  EXPECT_EQ(groups.GroupAt(1), 7);
}

TEST(LayoutTest, ShardsTileEveryClipEvenlyAndMatchAllGathersItems) {
  for (int ranks = 1; ranks <= 13; ++ranks) {
    const BlockLayout block = AllGatherLayout(1, ranks);
    for (int64_t tokens = 1; tokens <= 120; ++tokens) {
      const QueryGroups groups = FullGroups(tokens, 3);
      int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const TokenRange shard = ShardTokens(rank, ranks, tokens, 3);
        const GroupRange computed = groups.Of(block[rank]);
        ASSERT_EQ(shard.begin, next);
        ASSERT_LT(std::abs(computed.size() * ranks - groups.count()), ranks);
        ASSERT_EQ(groups.Tokens(computed), shard);
        next = shard.end;
      }
      ASSERT_EQ(next, tokens);
    }
  }
}

TEST(QueryGroupsTest, StartAnewAtEachSegmentAndCountVisiblePairs) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (int trial = 0; trial < 200; ++trial) {
    const mask::Mask video = RandomMask(random, /*longest_side=*/9);
    const auto global_tokens = static_cast<int64_t>(random() % 3 * 20);
    const QueryGroups groups(video, global_tokens, 16);
    int64_t next = 0;
    for (int64_t group = 0; group < groups.count(); ++group) {
      const TokenRange tokens = groups.Tokens({group, group + 1});
      ASSERT_EQ(tokens.begin, std::exchange(next, tokens.end)) << "trial " << trial;
      const int64_t segment = std::min(video.SegmentOf(tokens.begin), video.size() - 1);
      ASSERT_EQ((tokens.begin - video[segment].tokens.begin) % 16, 0);
      ASSERT_EQ(std::min(video.SegmentOf(tokens.end - 1), video.size() - 1), segment);
      ASSERT_EQ(groups.WorkOf({group, group + 1}).pairs, video.Pairs(tokens));
      const TokenRange rest = {tokens.begin, video.tokens()};
      const RangeWork work = groups.WorkOf({group, groups.count()});
      ASSERT_EQ(work.pairs, video.Pairs(rest));
      ASSERT_EQ(work.queries + work.global_queries, groups.tokens() - tokens.begin);
      ASSERT_GE(work.keys, CountTokens(video.VisibleFrom({&rest, 1})));
      ASSERT_EQ(groups.GroupAt(groups.FractionAt(group)), group);
      ASSERT_EQ(groups.GroupsBefore(tokens.end), group + 1);
    }
    ASSERT_EQ(next, video.tokens() + global_tokens);
    ASSERT_EQ(groups.GroupAt(1), groups.count());
  }
}

TEST(QueryGroupsTest, EqualFractionsHaveEqualWorkAtAnySize) {
  for (const int64_t frames : {21, 48, 192}) {
    const std::vector<mask::TokenGrid> clip = {{frames, 30, 52}};
    const QueryGroups groups({clip, {.chunk_frames = {3}, .teacher_forcing = true}}, 0, 256);
    for (const WorkItem& item : AllGatherLayout(1, 8)) {
      EXPECT_NEAR(groups.WorkOf(groups.Of(item)).pairs / groups.video().Pairs(), 1.0 / 8, 0.007);
    }
  }
}

TEST(QueryGroupsTest, CountTheKeysThatAnyRangeSees) {
  const std::vector<mask::TokenGrid> clips = {{7, 4, 10}, {3, 4, 9}};
  for (const mask::Mask& video :
       {mask::Mask(clips, {}), mask::Mask(clips, {{2}, /*window_frames=*/3, /*sink_frames=*/1}),
        mask::Mask(std::span(clips).first(1), {.chunk_frames = {2}, .teacher_forcing = true})}) {
    const QueryGroups groups(video, 0, 32);
    for (int64_t end = 1; end <= groups.count(); ++end) {
      for (int64_t begin = 0; begin < end; ++begin) {
        const TokenRange tokens = groups.Tokens({begin, end});
        ASSERT_EQ(groups.WorkOf({begin, end}).keys, CountTokens(video.VisibleFrom({&tokens, 1})));
      }
    }
  }
}

TEST(QueryGroupsTest, CellsStartAnewAtEachSegment) {
  const std::vector<mask::TokenGrid> clips = {{1, 1, 1000}, {1, 1, 20000}};
  const QueryGroups groups({clips, {}}, 50, 256);
  EXPECT_EQ(groups.WholeCells({256, 512}), TokenRange(0, 1000));
  EXPECT_EQ(groups.WholeCells({256, 1000}), TokenRange(0, 1000));
  EXPECT_EQ(groups.WholeCells({1000, 1256}), TokenRange(1000, 9192));
  EXPECT_EQ(groups.WholeCells({9448, 21010}), TokenRange(9192, 21010));
}

TEST(LayoutTest, UlyssesDealsWholeHeadsEvenly) {
  for (int heads = 1; heads <= 13; ++heads) {
    for (int ranks = 1; ranks <= 17; ++ranks) {
      const BlockLayout block = UlyssesLayout(heads, ranks);
      ASSERT_EQ(ValidationError(block, heads, ranks), std::nullopt);
      ASSERT_EQ(std::ssize(block), heads);
      std::vector<int> counts(ranks);
      for (const WorkItem& item : block) ++counts[item.rank];
      ASSERT_LE(std::ranges::max(counts) - std::ranges::min(counts), 1);
    }
  }
}

}  // namespace
}  // namespace dsv::layout
