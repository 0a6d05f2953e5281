#include "attention/sparsity/budgeting/budget.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace dsv::sparsity {
namespace {

// Lower powers are sharper heads.
KeptCurve PowerCurve(double power) {
  KeptCurve curve;
  for (int point = 0; point < KeptCurve::kPoints; ++point) {
    curve.kept[point] = std::pow(KeptCurve::PointDensity(point), power);
  }
  return curve;
}

double MeanDensity(const std::vector<HeadBudget>& budgets) {
  double total = 0;
  for (const HeadBudget& budget : budgets) total += budget.density;
  return total / static_cast<double>(budgets.size());
}

TEST(KeyGeometry, TheTailCountsAndOwnTokensAreTheLeast) {
  const KeyGeometry geometry = {.tokens = 32768, .group_size = 256};
  EXPECT_EQ(geometry.KeyCount(0.125), 4096 - 512);
  EXPECT_EQ(geometry.Density(4096 - 512), 0.125);
  EXPECT_EQ(geometry.KeyCount(1e-6), 256);
  EXPECT_EQ(geometry.Density(kDenseHead), 1);
  EXPECT_EQ((KeyGeometry{32768, 256, false}.KeyCount(0.125)), 4096);
  EXPECT_EQ((KeyGeometry{45, 64, true}.KeyCount(0.1)), 45);
  EXPECT_EQ((KeyGeometry{45, 64, true}.LeastDensity()), 1);
}

TEST(SpendBudget, MeetsTheMeanWithDenseHeadsCountedInFull) {
  int dense_heads = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::mt19937 random(trial);
    const auto between = [&](double low, double high) {
      return std::uniform_real_distribution(low, high)(random);
    };
    std::vector<KeptCurve> curves(1 + random() % 12);
    for (KeptCurve& curve : curves) curve = PowerCurve(between(0.02, 1.2));
    const SparseRange range = {between(0.002, 0.1), trial % 4 == 0 ? 1 : between(0.1, 0.9)};
    const double mean = between(range.least, 1);
    const std::vector<HeadBudget> budgets = SpendBudget(curves, mean, range);
    EXPECT_LE(MeanDensity(budgets), mean + 1e-9);
    // All that may be left over is less than one more dense head.
    EXPECT_GE(MeanDensity(budgets), mean - (1 - range.most) / curves.size() - 1e-9);
    for (const HeadBudget& budget : budgets) {
      dense_heads += budget.dense ? 1 : 0;
      EXPECT_TRUE(budget.dense ? budget.density == 1 && range.most < 1
                               : budget.density >= range.least && budget.density <= range.most);
    }
  }
  EXPECT_GT(dense_heads, 0);
}

TEST(SpendBudget, NoOtherSplitKeepsMore) {
  const std::vector<KeptCurve> curves = {PowerCurve(0.1), PowerCurve(0.5)};
  const std::vector<HeadBudget> budgets = SpendBudget(curves, 0.125, {0.01, 1});
  const double kept = budgets[0].Kept(curves[0]) + budgets[1].Kept(curves[1]);
  for (int thousandths = 10; thousandths <= 240; ++thousandths) {
    const double first = thousandths / 1000.0;
    EXPECT_GE(kept, curves[0].At(first) + curves[1].At(0.25 - first) - 1e-12);
  }
}

TEST(SpendBudget, RunsDenseWhereSparseCannotPay) {
  const std::vector<KeptCurve> curves(2, PowerCurve(0.1));
  EXPECT_TRUE(SpendBudget(curves, 0.125, {0.1, 0.05})[0].dense);
  EXPECT_TRUE(SpendBudget(curves, 1, {0.1, 0.7})[1].dense);
  EXPECT_EQ(SpendBudget(curves, 0.01, {0.1, 0.7})[0], (HeadBudget{0.1, false}));
}

TEST(KeepOnAverage, KeepsJustEnoughAtTheLeastDensity) {
  const std::vector<KeptCurve> curves = {PowerCurve(0.02), PowerCurve(0.1), PowerCurve(0.3)};
  const auto mean_kept = [&](const std::vector<HeadBudget>& budgets) {
    return (budgets[0].Kept(curves[0]) + budgets[1].Kept(curves[1]) + budgets[2].Kept(curves[2])) /
           3;
  };
  for (const double wanted : {0.7, 0.8, 0.9}) {
    const std::vector<HeadBudget> budgets = KeepOnAverage(curves, wanted, {0.01, 1});
    EXPECT_NEAR(mean_kept(budgets), wanted, 1e-9);
    EXPECT_LT(mean_kept(SpendBudget(curves, 0.99 * MeanDensity(budgets), {0.01, 1})), wanted);
  }
  EXPECT_EQ(MeanDensity(KeepOnAverage(curves, 1, {0.01, 0.6})), 1);
}

TEST(KeepMass, ADiffuseHeadRunsDenseBesideSparseOnes) {
  const std::vector<KeptCurve> curves = {PowerCurve(1), PowerCurve(0.05), PowerCurve(0.001)};
  const std::vector<HeadBudget> budgets = KeepMass(curves, 0.9, {0.02, 0.6});
  EXPECT_TRUE(budgets[0].dense);
  EXPECT_NEAR(budgets[1].density, std::pow(0.9, 20), 1e-3);
  EXPECT_EQ(budgets[2], (HeadBudget{0.02, false}));
}

}  // namespace
}  // namespace dsv::sparsity
