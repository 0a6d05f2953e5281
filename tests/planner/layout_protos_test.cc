#include "planner/live/layout_protos.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

namespace dsv::planner {
namespace {

using ::testing::HasSubstr;

TEST(LayoutTest, JobsStartOnUlyssesUnlessAllGatherIsPinned) {
  const LayoutShape shape = {.blocks = 2, .heads = 5, .ranks = 3};
  for (const auto& [policy, items] :
       {std::pair(v1::LAYOUT_POLICY_PLANNED, 5), std::pair(v1::LAYOUT_POLICY_ULYSSES, 5),
        std::pair(v1::LAYOUT_POLICY_ALL_GATHER, 15)}) {
    const v1::Layout layout = InitialLayout(policy, shape);
    EXPECT_TRUE(ValidateLayout(layout, shape).ok());
    EXPECT_EQ(layout.version(), 0);
    EXPECT_EQ(layout.blocks(1).items_size(), items);
  }
}

// The error for two blocks of two heads in halves on two ranks, after `damage` to the second block.
template <typename Damage>
std::string ErrorAfter(Damage damage) {
  const LayoutShape shape = {.blocks = 2, .heads = 2, .ranks = 2};
  v1::Layout layout = InitialLayout(v1::LAYOUT_POLICY_ALL_GATHER, shape);
  damage(*layout.mutable_blocks(1)->mutable_items());
  return std::string(ValidateLayout(layout, shape).message());
}

TEST(LayoutTest, NamesTheItemAtFault) {
  EXPECT_EQ(ErrorAfter([](auto& items) { items[2].set_rank(2); }),
            "layout 0, block 1: item 2: rank is 2; allowed: 0 to 1");
  EXPECT_THAT(ErrorAfter([](auto& items) { items[0].set_head(-1); }), HasSubstr("head is -1"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items[0].clear_key_transfer(); }),
              HasSubstr("key_transfer is 0"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items[1].set_query_end(NAN); }), HasSubstr("nan"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items[1].set_query_end(1.5); }), HasSubstr("1.5"));
}

TEST(LayoutTest, RefusesGapsOverlapsAndDisorder) {
  for (const double begin : {std::nextafter(0.5, 1), 0.25}) {
    EXPECT_THAT(ErrorAfter([&](auto& items) { items[1].set_query_begin(begin); }),
                HasSubstr("head 0 at 0.5 comes next"));
  }
  EXPECT_THAT(ErrorAfter([](auto& items) { items.SwapElements(0, 2); }), HasSubstr("in order"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items[2].set_head(0); }), HasSubstr("exactly once"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items.RemoveLast(); }), HasSubstr("head 1 from 0.5"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items.DeleteSubrange(2, 2); }),
              HasSubstr("head 1 of 2"));
  EXPECT_THAT(ErrorAfter([](auto& items) { items.Clear(); }), HasSubstr("head 0 from 0"));
}

TEST(LayoutTest, RefusesAnotherJobsShape) {
  const v1::Layout layout = InitialLayout(v1::LAYOUT_POLICY_PLANNED, {2, 4, 2});
  EXPECT_THAT(std::string(ValidateLayout(layout, {2, 4, 3}).message()), HasSubstr("for 2 ranks"));
  EXPECT_THAT(std::string(ValidateLayout(layout, {3, 4, 2}).message()), HasSubstr("has 2 blocks"));
}

}  // namespace
}  // namespace dsv::planner
