#include "attention/sparsity/selecting/scorer.h"

#include <ATen/ATen.h>

#include <cmath>

#include "attention/layout/layout.h"
#include "kernels/selection.h"
#include "kernels/tensors.h"

namespace dsv::sparsity {
namespace {

// Returns features whose dot product ranks keys by their distance from a query group's centre, so
// that the window selector can use the same kernel as the other selectors. For a centre c and a key
// at position x, -|x - c|^2 = 2 dot(c, x) - |x|^2 + constant. |x|^2 is split into three one-byte
// features, so that every feature is exact in bf16 for grids of up to 512 tokens a side.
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
  // Key selection treats all scores below 2^-30 as equal. `scale` limits the logits to about this
  // magnitude, so that even the farthest key scores above 2^-30.
  constexpr double kLogitRange = 6;
  return {.query_means = finish({2 * centres, -at::ones_like(centres)}),
          .keys = finish({positions, low, middle, squares - middle - low}),
          .scale = kLogitRange / sizes.square().sum().item<double>()};
}

std::vector<TokenRange> OrElse(const std::vector<TokenRange>& ranges,
                               const std::vector<TokenRange>& all) {
  return ranges.empty() ? all : ranges;
}

at::Tensor MeansOf(const at::Tensor& means, int64_t dim, int64_t first_query, int64_t queries) {
  return means.narrow(dim, first_query / kernels::kQueryRun,
                      kernels::CeilDiv(queries, kernels::kQueryRun));
}

// Splits `ranges` at the boundaries between the mask's segments, and returns the parts' lengths.
std::vector<int64_t> LengthsIn(const mask::Mask& video, const std::vector<TokenRange>& ranges) {
  std::vector<int64_t> lengths;
  for (const TokenRange& range : ranges) {
    for (const mask::Segment& segment : video.SegmentsIn(range)) {
      lengths.push_back(segment.tokens.Intersect(range).size());
    }
  }
  return lengths;
}

kernels::Segments KernelSegments(const mask::Mask& video, const std::vector<TokenRange>& received,
                                 const std::vector<TokenRange>& computed) {
  kernels::Segments segments = {.key_lengths = LengthsIn(video, {{0, video.tokens()}})};
  for (const TokenRange& range : computed) {
    for (const mask::Segment& segment : video.SegmentsIn(range)) {
      const TokenRange tokens = segment.tokens.Intersect(range);
      const int64_t row = layout::CountTokens(received, {0, tokens.begin});
      segments.queries.push_back({.places = {row, row + tokens.size()}, .first_key = tokens.begin});
      for (const auto [begin, end] : segment.visible) {
        segments.queries.back().visible.push_back({begin, end});
      }
    }
  }
  return segments;
}

// Sets `pattern.selection` when the mask has several segments. On entry, `pattern.key_counts` is
// [segments, heads]. On return, `key_counts` has each head's maximum over the segments.
void SelectInSegments(const Scoring& scoring, kernels::SparsePattern& pattern) {
  pattern.selection =
      kernels::SelectKeys(scoring.query_means, scoring.keys, pattern.key_counts, pattern.group_size,
                          /*first_query=*/0, scoring.scale,
                          {scoring.groups.query_places, scoring.key_weights}, scoring.segments);
  std::vector<int64_t>& counts = pattern.key_counts;
  const size_t heads = scoring.keys.size(1);
  for (size_t at = heads; at < counts.size(); ++at)
    counts[at % heads] = std::max(counts[at % heads], counts[at]);
  counts.resize(heads);
}

}  // namespace

Scoring FullRankScoring(const at::Tensor& queries, const at::Tensor& keys, Scoring grouped) {
  grouped.query_means = kernels::QueryMeans(queries, grouped.groups.query_order, grouped.segments);
  grouped.keys = keys;
  grouped.scale = 1 / std::sqrt(queries.size(3));
  return grouped;
}

kernels::SparsePattern SelectPattern(const Scoring& scoring, const Queries& queries,
                                     std::vector<int64_t> key_counts, const KeyGeometry& geometry) {
  using kernels::kCell;
  const kernels::ContentGroups& groups = scoring.groups;
  kernels::SparsePattern pattern = {.key_counts = std::move(key_counts),
                                    .group_size = geometry.group_size,
                                    .tail = geometry.tail,
                                    .key_order = groups.key_order,
                                    .key_places = groups.key_places,
                                    .segments = scoring.segments};
  if (!scoring.segments.empty()) {
    pattern.query_order = groups.query_order;
    SelectInSegments(scoring, pattern);
    return pattern;
  }

  const std::vector<TokenRange> received = OrElse(queries.received, {{0, geometry.tokens}});
  std::vector<at::Tensor> selections;
  std::vector<at::Tensor> orders;
  for (const TokenRange& range : OrElse(queries.computed, received)) {
    const int64_t row = layout::CountTokens(received, {0, range.begin});
    kernels::SelectionHints hints = {.key_weights = scoring.key_weights};
    if (groups.query_order.defined()) {
      orders.push_back(groups.query_order.narrow(2, row, range.size()));
      hints.query_places = groups.query_places.slice(
          2, row / kCell * kCell, kernels::CeilDiv(row + range.size(), kCell) * kCell);
    }
    selections.push_back(kernels::SelectKeys(MeansOf(scoring.query_means, 2, row, range.size()),
                                             scoring.keys, pattern.key_counts, geometry.group_size,
                                             range.begin, scoring.scale, hints));
  }
  pattern.selection = kernels::Concatenate(selections, 2);
  if (!orders.empty()) pattern.query_order = kernels::Concatenate(orders, 2);
  return pattern;
}

Scorer::Scorer(const Options& options, const Predictor* predictor)
    : selector_(options.selector),
      grouping_(options.grouping),
      spares_tail_(options.tail && options.rule != BudgetRule::kMass),
      predictor_(predictor) {}

at::Tensor Scorer::QueryFeatures(const HeadSet& heads, const at::Tensor& queries) const {
  return predictor_->ProjectQueries(heads, queries);
}

at::Tensor Scorer::KeyFeatures(const HeadSet& heads, const at::Tensor& keys) const {
  if (selector_ == Selector::kWindow) return {};
  if (selector_ == Selector::kLowRank) return predictor_->ProjectKeys(heads, keys);
  if (keys.size(1) == heads.size()) return keys;
  return keys.repeat_interleave(heads.size() / keys.size(1), 1);
}

Scoring Scorer::Score(const HeadSet& heads, const Queries& queries, const at::Tensor& key_features,
                      const mask::Mask& video, int64_t group_size) const {
  if (selector_ == Selector::kWindow) {
    return ScoreByDistance(heads, queries, video[0].grid, group_size);
  }
  Scoring scoring;
  std::vector<int64_t> received_lengths;
  if (video.size() > 1) {
    const std::vector<TokenRange> received = OrElse(queries.received, {video.queries()});
    scoring.segments = KernelSegments(video, received, OrElse(queries.computed, received));
    received_lengths = LengthsIn(video, received);
  }
  if (grouping_ == Grouping::kContent) {
    return ScoreByContent(heads, queries, key_features, std::move(scoring), received_lengths);
  }
  scoring = FullRankScoring(queries.rows, key_features, std::move(scoring));
  if (selector_ == Selector::kLowRank)
    scoring.query_means = QueryFeatures(heads, scoring.query_means);
  return scoring;
}

Scoring Scorer::ScoreByContent(const HeadSet& heads, const Queries& queries,
                               const at::Tensor& key_features, Scoring scoring,
                               at::IntArrayRef received_lengths) const {
  const bool low_rank = selector_ == Selector::kLowRank;
  const at::Tensor features =
      queries.features.defined() ? queries.features : QueryFeatures(heads, queries.rows);
  scoring.groups = kernels::GroupByContent(
      features, low_rank ? key_features : predictor_->ProjectKeys(heads, key_features),
      received_lengths, scoring.segments.key_lengths);
  if (spares_tail_) scoring.key_weights = scoring.groups.key_distances;
  if (!low_rank) return FullRankScoring(queries.rows, key_features, std::move(scoring));
  scoring.query_means = kernels::QueryMeans(features, scoring.groups.query_order, scoring.segments);
  scoring.keys = key_features;
  scoring.scale = 1 / std::sqrt(queries.rows.size(3));
  return scoring;
}

Scoring Scorer::ScoreByDistance(const HeadSet& heads, const Queries& queries, const TokenGrid& grid,
                                int64_t group_size) const {
  Scoring& window = windows_[{grid, group_size}];
  if (!window.keys.defined()) window = WindowScoring(grid, group_size, queries.rows.options());
  std::vector<at::Tensor> means;
  for (const TokenRange& range : OrElse(queries.received, {{0, grid.tokens()}})) {
    means.push_back(MeansOf(window.query_means, 0, range.begin, range.size()));
  }
  const std::array<int64_t, 4> shape = {queries.rows.size(0), heads.size(), -1, -1};
  return {.query_means = kernels::Concatenate(means, 0).expand(shape),
          .keys = window.keys.expand(shape),
          .scale = window.scale};
}

}  // namespace dsv::sparsity
