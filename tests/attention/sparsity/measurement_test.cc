// The predictor's gradient, the profiler's figures, the selectors and the calibration.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "attention/sparsity/measuring/calibration.h"
#include "attention/sparsity/measuring/error_profile.h"
#include "attention/sparsity/measuring/key_unions.h"
#include "attention/sparsity/measuring/sampled_attention.h"
#include "attention/sparsity/measuring/sampled_output.h"
#include "attention/sparsity/measuring/tail_fit.h"
#include "kernels/selection.h"
#include "tests/attention/sparsity/structured_heads.h"

namespace dsv::sparsity {
namespace {

constexpr TokenGrid kGrid = {5, 9, 11};

TEST(ErrorProfile, DoesNotUnderstateTheErrorOfAGroupsOwnKeys) {
  for (const int64_t tokens : {512, 2048, 32768}) {
    const KeyGeometry geometry = {tokens, /*group_size=*/128};
    const auto squared_error = [&](double density) {
      return 0.1 * std::pow(128.0 / static_cast<double>(geometry.KeyCount(density)), 4);
    };
    std::vector<double> measured = {1};
    for (const double each : ErrorProfile::Densities()) measured.push_back(squared_error(each));
    measured[1] *= 1 + 1e-7;  // Equal errors may be rounded differently.
    ErrorProfile profile({.blocks = 1, .heads = 1, .max_tokens = tokens});
    profile.Add(HeadSet::Consecutive(0, 0, 1), tokens, /*pairs=*/1, {},
                at::tensor(measured).view({1, 1, -1}));
    profile.Finish(/*decay=*/0);
    EXPECT_NEAR(1 - profile.Curves({})[0].At(geometry.LeastDensity()), 0.1, 1e-6) << tokens;
  }
}

class PredictorGradient : public testing::TestWithParam<PredictorLoss> {};

TEST_P(PredictorGradient, EqualsAutograds) {
  Predictor predictor({.blocks = 2,
                       .heads = 3,
                       .head_dim = 24,
                       .dtype = at::kDouble,
                       .predictor_loss = GetParam()});
  const Rows rows = StructuredRows(kGrid, 2, 2, 24, 1);
  const at::Tensor queries = rows.query.transpose(1, 2).narrow(2, 0, 10);
  const at::Tensor keys = rows.key.transpose(1, 2);
  const at::Tensor loss = predictor.Learn(HeadSet::Consecutive(1, 1, 2), queries, keys, true);

  const at::Tensor weight = predictor.State().at("predictor.weight").clone().requires_grad_();
  const at::Tensor used = weight[1].narrow(1, 1, 2);
  const at::Tensor exact = queries.matmul(keys.mT()) / std::sqrt(24);
  const at::Tensor predicted =
      queries.matmul(used[0]).matmul(keys.matmul(used[1]).mT()) / std::sqrt(24);
  const at::Tensor expected =
      GetParam() == PredictorLoss::kCrossEntropy
          ? (exact.softmax(-1) * (exact.log_softmax(-1) - predicted.log_softmax(-1))).sum(-1)
          : 0.95 * (1 - at::cosine_similarity(predicted, exact, -1)) +
                0.05 * (predicted.norm(2, -1) / exact.norm(2, -1) - 1).square();
  expected.mean(-1).sum().backward();
  EXPECT_LT(RelativeError(loss, expected.mean(-1)), 1e-10);
  EXPECT_LT(RelativeError(predictor.gradient(), weight.grad()), 1e-10);
}

INSTANTIATE_TEST_SUITE_P(Losses, PredictorGradient,
                         testing::Values(PredictorLoss::kCrossEntropy, PredictorLoss::kCosine));

TEST(SampledAttention, KeptMassIsThatOfTheRealSelection) {
  const Rows rows = StructuredRows(kGrid, 1, 3, 16, 2);
  const at::Tensor query = rows.query.transpose(1, 2);
  const at::Tensor key = rows.key.transpose(1, 2);
  const QuerySample sample = QuerySample::Draw(1, 2, 3, kGrid.tokens(), 64);
  const at::Tensor index = at::tensor(sample.queries);
  const SampledAttention sampled(sample, query, key);
  const at::Tensor exact = (query.index_select(2, index).matmul(key.mT()) / 4).softmax(-1);

  const Scoring scoring = FullRankScoring(query, key);
  for (const int64_t group_size : {64, 32}) {
    const KeyGeometry geometry = {kGrid.tokens(), group_size};
    const at::Tensor curve = sampled.KeptMass(sampled.Ranking(scoring, group_size), geometry);
    for (const int point : {0, 27, 30, 33, 36}) {
      const std::vector<int64_t> counts(3, geometry.KeyCount(KeptCurve::PointDensity(point)));
      const at::Tensor selected = kernels::UnpackSelection(
          kernels::SelectKeys(scoring.query_means, key, counts, group_size, 0, scoring.scale),
          kGrid.tokens());
      const at::Tensor kept =
          (exact * selected.index_select(2, index.floor_divide(group_size))).sum(-1).mean(-1);
      EXPECT_LT(RelativeError(curve.select(-1, point), kept), 1e-9) << point;
    }
  }
}

at::Tensor SomeGains() { return at::linspace(-0.3, 1, 18, at::kDouble).view({2, 1, 3, 3}); }

TEST(SampledAttention, ErrorsAreThoseOfTheRealKernels) {
  const Rows rows = StructuredRows(kGrid, 2, 3, 24, 2);
  const at::Tensor query = rows.query.transpose(1, 2);
  const at::Tensor key = rows.key.transpose(1, 2);
  const at::Tensor value = rows.value.transpose(1, 2);
  const at::Tensor exact = at::scaled_dot_product_attention(query, key, value);
  const QuerySample sample = QuerySample::Draw(1, 2, 3, kGrid.tokens(), 32);
  const HeadSet heads = HeadSet::Consecutive(0, 0, 3);
  const std::vector<int64_t> key_counts = {32, kGrid.tokens() / 5, kGrid.tokens() / 2};

  for (const auto& [grouping, tail] :
       {std::pair(Grouping::kContent, true), std::pair(Grouping::kContent, false),
        std::pair(Grouping::kPosition, true)}) {
    const Options options = {
        .heads = 3, .head_dim = 24, .dtype = at::kDouble, .tail = tail, .grouping = grouping};
    const Predictor predictor(options);
    const Scorer scorer(options, &predictor);
    const Scoring scoring = scorer.Score(heads, {query}, scorer.KeyFeatures(heads, key), kGrid, 32);
    const KeyGeometry geometry = {kGrid.tokens(), 32, tail};
    const SampledAttention sampled(sample, query, key, scoring.groups.query_order);
    const at::Tensor gains = tail ? SomeGains() : at::Tensor();
    const at::Tensor errors =
        SampledOutput(sampled, scoring, sampled.Ranking(scoring, 32), value, gains)
            .SquaredErrors(key_counts);
    const auto mean_square = [&](const at::Tensor& outputs) {
      return kernels::InOrder(outputs, scoring.groups.query_order)
          .index_select(2, at::tensor(sample.queries))
          .square()
          .sum(3)
          .mean(2);
    };
    EXPECT_LT(RelativeError(errors.select(2, 0), mean_square(exact)), 1e-9);
    for (int64_t i = 0; i < std::ssize(key_counts); ++i) {
      kernels::SparsePattern pattern =
          SelectPattern(scoring, {}, std::vector(3, key_counts[i]), geometry);
      pattern.tail_gains = gains;
      const at::Tensor output = kernels::SparseAttention(query, key, value, pattern).output;
      EXPECT_LT(RelativeError(errors.select(2, i + 1), mean_square(output - exact)), 1e-9)
          << key_counts[i];
    }
  }
}

TEST(SampledAttention, ErrorsOfASegmentAreThoseOfTheRealKernels) {
  const std::vector<TokenGrid> grids = {{1, 7, 11}, {2, 7, 11}, {1, 7, 11}};
  const mask::Mask view = mask::Mask::OfOneSegment(grids, /*own=*/1);
  const Rows rows = StructuredRows({4, 7, 11}, 2, 3, 24, 2);
  const at::Tensor query = rows.query.narrow(1, 77, 154).transpose(1, 2);
  const at::Tensor key = rows.key.transpose(1, 2);
  const at::Tensor value = rows.value.transpose(1, 2);
  const at::Tensor exact = at::scaled_dot_product_attention(query, key, value);
  const QuerySample sample = QuerySample::Draw(1, 2, 3, 154, 32);
  const HeadSet heads = HeadSet::Consecutive(0, 0, 3);
  const KeyGeometry geometry = {.tokens = 308, .group_size = 32, .runs = 7};

  for (const Grouping grouping : {Grouping::kContent, Grouping::kPosition}) {
    const Options options = {
        .heads = 3, .head_dim = 24, .dtype = at::kDouble, .grouping = grouping};
    const Predictor predictor(options);
    const Scorer scorer(options, &predictor);
    const Scoring scoring = scorer.Score(heads, {query}, scorer.KeyFeatures(heads, key), view, 32);
    const SampledAttention sampled(sample, query, key, scoring.groups.query_order);
    const at::Tensor errors =
        SampledOutput(sampled, scoring, sampled.Ranking(scoring, 32), value, SomeGains())
            .SquaredErrors({85});
    kernels::SparsePattern pattern = SelectPattern(scoring, {}, {85, 85, 85}, geometry);
    pattern.tail_gains = SomeGains();
    const at::Tensor missed =
        kernels::InOrder(kernels::SparseAttention(query, key, value, pattern).output - exact,
                         scoring.groups.query_order)
            .index_select(2, at::tensor(sample.queries));
    EXPECT_LT(RelativeError(errors.select(2, 1), missed.square().sum(3).mean(2)), 1e-9);
  }
}

TEST(TailFit, FindsGainsThatNoSmallChangeImproves) {
  const Rows rows = StructuredRows(kGrid, 2, 3, 24, 2);
  const at::Tensor query = rows.query.transpose(1, 2);
  const at::Tensor key = rows.key.transpose(1, 2);
  const at::Tensor value = rows.value.transpose(1, 2) + key;
  const Options options = {.blocks = 1, .heads = 3, .head_dim = 24, .dtype = at::kDouble};
  const HeadSet heads = HeadSet::Consecutive(0, 0, 3);
  const Scoring scoring = FullRankScoring(query, key);
  const SampledAttention sampled(QuerySample::Draw(1, 2, 3, kGrid.tokens(), 32), query, key);
  const auto with = [&](const at::Tensor& some) {
    return SampledOutput(sampled, scoring, sampled.Ranking(scoring, 32), value, some);
  };
  const auto errors = [&](const at::Tensor& some) {
    const at::Tensor squares = with(some).SquaredErrors({64});
    return (squares.select(2, 1) / squares.select(2, 0)).sum(0);
  };

  TailFit fit(options);
  const auto gains = [&] { return fit.Gains(heads, 2, 1, {}); };
  const at::Tensor plain = errors(gains());
  for (int profile = 0; profile < 12; ++profile) {
    fit.Add(heads, 1, {}, with(gains()).NormalEquations(std::vector<int64_t>(6, 64)));
    fit.Finish();
  }
  const at::Tensor fitted = errors(gains());
  EXPECT_LT((fitted.sum() / plain.sum()).item<double>(), 0.8);
  for (const at::Tensor& change : (0.1 * at::cat({at::eye(3), -at::eye(3)})).unbind()) {
    const at::Tensor changed =
        (gains() + change).clamp(at::tensor({-2.0, -0.5, 0.0}), at::tensor({3.0, 3.0, 1.25}));
    EXPECT_GT((errors(changed) / fitted).min().item<double>(), 0.99) << gains();
  }
}

TEST(TailFit, FitsEachBandOfNoiseAndIgnoresWhatIsNotFinite) {
  TailFit fit({.blocks = 1, .heads = 1, .head_dim = 24, .dtype = at::kDouble});
  const HeadSet head = HeadSet::Consecutive(0, 0, 1);
  const auto profile = [&](double level, double best) {
    fit.Add(head, 1, std::array{level},
            at::cat({at::eye(3), at::full({3, 1}, best)}, 1).view({1, 1, 3, 4}));
    fit.Finish();
  };
  profile(0.1, 0.8);
  profile(0.9, 0.2);
  profile(0.9, NAN);
  const at::Tensor gains = fit.Gains(head, 1, 3, std::array{0.1, 0.6, 0.9});
  EXPECT_NEAR(gains[0][0][0][0].item<double>(), 0.8, 0.03);
  EXPECT_NEAR(gains[0][1][0][0].item<double>(), 0.5, 0.03) << "an unseen band takes the mean";
  EXPECT_NEAR(gains[0][2][0][0].item<double>(), 0.2, 0.03);
}

TEST(SampledAttention, SparsityCountsTheKeysThatHoldNineTenths) {
  // Every query attends evenly to 25 of 200 keys, of which 23 hold 90%.
  const at::Tensor keys = at::zeros({1, 1, 200, 1}, at::kDouble);
  keys.narrow(2, 60, 25).fill_(50);
  const QuerySample sample = QuerySample::Draw(1, 1, 1, 200, 32);
  const SampledAttention sampled(sample, at::ones_like(keys), keys);
  EXPECT_DOUBLE_EQ(sampled.Sparsity().item<double>(), 1 - 23.0 / 200);
}

TEST(QuerySample, FollowsSeedStepAndBlock) {
  const std::vector<int64_t> queries = QuerySample::Draw(1, 2, 3, 5000, 128).queries;
  EXPECT_THAT(queries, testing::Each(testing::Lt(5000)));
  EXPECT_EQ(queries, QuerySample::Draw(1, 2, 3, 5000, 128).queries);
  EXPECT_NE(queries, QuerySample::Draw(2, 2, 3, 5000, 128).queries);
  EXPECT_NE(queries, QuerySample::Draw(1, 3, 3, 5000, 128).queries);
  EXPECT_NE(queries, QuerySample::Draw(1, 2, 4, 5000, 128).queries);
  EXPECT_THAT(QuerySample::Draw(1, 2, 3, 1, 128).queries, testing::Each(0));
}

TEST(Scorer, TheWindowKeepsTheKeysNearestToAGroupsCentre) {
  constexpr TokenGrid kWide = {3, 10, 70};
  const Scorer scorer({.selector = Selector::kWindow}, nullptr);
  const at::Tensor queries = at::zeros({1, 1, 128, 8}, at::kBFloat16);
  const Scoring scoring = scorer.Score({0, {0}}, {queries, {{640, 768}}}, {}, kWide, 64);
  const at::Tensor selected = kernels::UnpackSelection(
      kernels::SelectKeys(scoring.query_means, scoring.keys, {400}, 64, 640, scoring.scale),
      kWide.tokens());
  const at::Tensor positions = TokenPositions(kWide).to(at::kDouble);
  for (const int64_t group : {0, 1}) {
    const at::Tensor centre = positions.narrow(0, 640 + 64 * group, 64).mean(0);
    const at::Tensor distance = (positions - centre).norm(2, 1);
    const at::Tensor inside = selected[0][0][group];
    // The centre is rounded to a token, and scores to eight bits.
    EXPECT_LT(distance.masked_select(inside).max().item<double>(),
              distance.masked_select(~inside).min().item<double>() + 2);
  }
}

TEST(KeyUnionShares, AveragesOverHalvesAndQuarters) {
  // Group g of 5 selects keys [10 g, 10 g + 20) of 100.
  const at::Tensor selected = at::zeros({1, 1, 5, 100}, at::kBool);
  for (int64_t group = 0; group < 5; ++group) selected[0][0][group].narrow(0, 10 * group, 20) = 1;
  const at::Tensor shares = KeyUnionShares(kernels::PackSelection(selected), 100, 2)[0][0];
  EXPECT_DOUBLE_EQ(shares[0].item<double>(), (30 + 40) / 200.0);
  EXPECT_DOUBLE_EQ(shares[1].item<double>(), (20 + 20 + 20 + 30) / 400.0);
}

TEST(Costs, BreakEvenCountsSelectionAndFixedCosts) {
  const Costs costs = {.dense_seconds_per_pair = 10,
                       .sparse_seconds_per_pair = 16,
                       .selection_seconds_per_pair = 1,
                       .sparse_seconds_per_query = 1000};
  EXPECT_EQ(costs.BreakEvenDensity(1000), 0.5);
  EXPECT_EQ(costs.BreakEvenDensity(100), 0);
  EXPECT_LT((Costs{10, 1}.BreakEvenDensity(100)), 1);
}

TEST(Costs, AreMeasuredOnceAndAgainIfTheFileIsDamaged) {
  namespace fs = std::filesystem;
  const fs::path folder = testing::TempDir() + "dsv-calibration-" + std::to_string(getpid());
  const Options options = {.head_dim = 16, .max_tokens = 500, .group_size = 128};
  const Costs costs = CachedCosts(options, folder);
  EXPECT_GT(costs.dense_seconds_per_pair, 0);
  EXPECT_GT(costs.sparse_seconds_per_pair, 0);
  EXPECT_GT(costs.selection_seconds_per_pair, 0);
  EXPECT_EQ(CachedCosts(options, folder), costs);

  const fs::path file = fs::directory_iterator(folder)->path();
  std::ofstream(file) << "1 2 3 4 5\n";
  EXPECT_EQ(CachedCosts(options, folder), (Costs{1, 2, 3, 4, 5}));
  std::ofstream(file) << "1 2 3 4 5";
  const Costs again = CachedCosts(options, folder);
  EXPECT_LT(again.dense_seconds_per_pair, 1);
  EXPECT_EQ(CachedCosts(options, folder), again);
  EXPECT_EQ(fs::remove_all(folder), 2);
}

}  // namespace
}  // namespace dsv::sparsity
