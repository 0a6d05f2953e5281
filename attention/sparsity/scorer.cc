#include "attention/sparsity/scorer.h"

#include <ATen/ATen.h>

#include <cmath>

#include "kernels/selection.h"

namespace dsv::sparsity {
namespace {

// Writes minus the squared distance from a group's centre c to a key x as 2 c.x - x.x, so that the
// window takes the same fused kernel as the predictor. Every feature is exact in bf16 for grids up
// to 512 a side.
Scoring WindowScoring(const TokenGrid& grid, int64_t group_size, const at::TensorOptions& options) {
  const at::Tensor sizes = at::tensor({grid.frames, grid.height, grid.width});
  const at::Tensor positions = (TokenPositions(grid) - sizes.floor_divide(2)).to(at::kDouble);
  const int64_t runs = kernels::CeilDiv(grid.tokens(), kernels::kQueryRun);
  const at::Tensor centres = kernels::RunMeans(positions.view({1, 1, -1, 3}), group_size)[0][0]
                                 .round()
                                 .repeat_interleave(group_size / kernels::kQueryRun, 0)
                                 .narrow(0, 0, runs);

  const at::Tensor squares = positions.square().sum(1, true);
  const at::Tensor low = squares.remainder(256);
  const at::Tensor middle = squares.remainder(256 * 256) - low;
  const auto finish = [&](at::TensorList columns) {
    const at::Tensor features = at::cat(columns, 1);
    return at::constant_pad_nd(features, {0, Predictor::kRank - features.size(1)}).to(options);
  };
  // Selection cannot tell scores below 2^-30 apart, which the farthest key must stay above.
  constexpr double kLogitRange = 6;
  return {.query_means = finish({2 * centres, -at::ones_like(centres)}),
          .keys = finish({positions, low, middle, squares - middle - low}),
          .scale = kLogitRange / sizes.square().sum().item<double>()};
}

}  // namespace

Scoring FullRankScoring(const at::Tensor& queries, const at::Tensor& keys) {
  return {.query_means = kernels::QueryMeans(queries),
          .keys = keys,
          .scale = 1 / std::sqrt(queries.size(3))};
}

at::Tensor Scorer::KeyFeatures(const HeadSet& heads, const at::Tensor& keys) const {
  if (selector_ == Selector::kWindow) return {};
  return selector_ == Selector::kLowRank ? predictor_->ProjectKeys(heads, keys) : keys;
}

Scoring Scorer::Score(const HeadSet& heads, const QuerySpan& queries,
                      const at::Tensor& key_features, const TokenGrid& grid,
                      int64_t group_size) const {
  if (selector_ != Selector::kWindow) {
    Scoring scoring = FullRankScoring(queries.rows, key_features);
    if (selector_ == Selector::kLowRank) {
      scoring.query_means = predictor_->ProjectQueries(heads, scoring.query_means);
    }
    return scoring;
  }

  Scoring& window = windows_[{grid, group_size}];
  if (!window.keys.defined()) window = WindowScoring(grid, group_size, queries.rows.options());
  const std::array<int64_t, 4> shape = {queries.rows.size(0), heads.size(), -1, -1};
  const int64_t runs = kernels::CeilDiv(queries.rows.size(2), kernels::kQueryRun);
  return {.query_means =
              window.query_means.narrow(0, queries.first / kernels::kQueryRun, runs).expand(shape),
          .keys = window.keys.expand(shape),
          .scale = window.scale};
}

}  // namespace dsv::sparsity
