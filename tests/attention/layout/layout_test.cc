#include "attention/layout/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace dsv::layout {
namespace {

TEST(LayoutTest, FractionsRoundToTheNearestGroupWithHalvesUp) {
  EXPECT_EQ(GroupAt(0, 7), 0);
  EXPECT_EQ(GroupAt(0.49, 7), 3);
  EXPECT_EQ(GroupAt(0.5, 7), 4);
  EXPECT_EQ(GroupAt(1, 7), 7);
}

TEST(LayoutTest, ShardsTileEveryClipEvenlyAndMatchAllGathersItems) {
  for (int ranks = 1; ranks <= 13; ++ranks) {
    const BlockLayout block = AllGatherLayout(1, ranks);
    for (int64_t groups = 1; groups <= 40; ++groups) {
      int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const GroupRange shard = ShardGroups(rank, ranks, groups);
        ASSERT_EQ(shard.begin, next);
        ASSERT_LT(std::abs(shard.size() * ranks - groups), ranks);
        ASSERT_EQ(ItemGroups(block[rank], groups), shard);
        next = shard.end;
      }
      ASSERT_EQ(next, groups);
    }
  }
}

TEST(LayoutTest, UlyssesDealsWholeHeadsEvenly) {
  for (int heads = 1; heads <= 13; ++heads) {
    for (int ranks = 1; ranks <= 17; ++ranks) {
      const BlockLayout block = UlyssesLayout(heads, ranks);
      ASSERT_EQ(FindFault(block, heads, ranks), std::nullopt);
      ASSERT_EQ(std::ssize(block), heads);
      std::vector<int> counts(ranks);
      for (const WorkItem& item : block) ++counts[item.rank];
      ASSERT_LE(std::ranges::max(counts) - std::ranges::min(counts), 1);
    }
  }
}

}  // namespace
}  // namespace dsv::layout
