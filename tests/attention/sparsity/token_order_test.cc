#include "attention/sparsity/selecting/token_order.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace dsv::sparsity {
namespace {

// The mean squared distance of a token from the centre of its run.
double Spread(const at::Tensor& positions, int64_t run) {
  const at::Tensor runs =
      positions.narrow(0, 0, positions.size(0) / run * run).to(at::kDouble).view({-1, run, 3});
  return (runs - runs.mean(1, true)).square().sum(2).mean().item<double>();
}

TEST(TokenOrder, UsesEveryTokenOnce) {
  for (const TokenGrid grid :
       {TokenGrid{1, 1, 1}, {3, 3, 5}, {5, 6, 7}, {1, 17, 300}, {21, 30, 52}}) {
    const at::Tensor order = TokenOrder(grid);
    EXPECT_TRUE(std::get<0>(order.sort()).equal(at::arange(grid.tokens())));
    const at::Tensor positions = TokenPositions(grid);
    EXPECT_TRUE(positions.select(1, 0).equal(order.floor_divide(grid.height * grid.width)));
    EXPECT_TRUE(positions.select(1, 2).equal(order.remainder(grid.width)));
  }
}

TEST(TokenOrder, RunsAreNearlyAsCompactAsCubes) {
  for (const TokenGrid grid : {TokenGrid{21, 30, 52}, {8, 16, 16}, {13, 23, 40}}) {
    const at::Tensor positions = TokenPositions(grid);
    for (const int64_t run : {16, 32, 64, 128, 256}) {
      const double cube = std::pow(run, 2.0 / 3) / 4;
      EXPECT_LT(Spread(positions, run), 1.4 * cube) << grid.frames << " frames, runs of " << run;
    }
  }
}

TEST(TokenOrder, RefusesAnEmptyGrid) { EXPECT_THROW(TokenOrder({4, 0, 4}), c10::Error); }

}  // namespace
}  // namespace dsv::sparsity
