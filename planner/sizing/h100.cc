#include "planner/sizing/h100.h"

#include <algorithm>
#include <array>

namespace dsv::planner {
namespace {

// Forward and backward in bf16, for 12 heads at 32,768 tokens, with groups of 256 by content and a
// density of 10%. docs/scaling.md says where each figure comes from.
constexpr double kHeads = 12;
constexpr double kTokens = 32768;
constexpr double kDensity = 0.1;

struct Kernels {
  int64_t head_dim;
  double dense_seconds;
  // Without selection and grouping.
  double sparse_seconds;
  // The part of that which grows only with the tokens: listing, zeroing and converting.
  double sparse_linear_seconds;
  double selection_seconds;
  // With the predictor's projections.
  double grouping_seconds;
  // Selecting, listing, zeroing and converting for one group of one head, over kPartKeys.
  double part_seconds;
};
constexpr double kPartKeys = 131072;

// By ascending head size.
constexpr std::array<Kernels, 3> kKernels = {{
    {64, 25.4e-3, 3.15e-3, 0.26e-3, 0.31e-3, 0.31e-3, 0.65e-3},
    {128, 41.55e-3, 4.64e-3, 0.51e-3, 0.34e-3, 0.31e-3, 0.65e-3},
    {256, 109e-3, 11.67e-3, 1.02e-3, 0.41e-3, 0.31e-3, 0.65e-3},
}};

// One Wan 1.3B block at as many tokens.
const ModelShape kModel = {.heads = 12, .head_dim = 128, .ffn_dim = 8960};
constexpr double kRestOfBlockSeconds = 21.7e-3;

double RestOfBlockWork(const ModelShape& model) {
  return FamilyOf(model).Profile(model).multiply_adds;
}

}  // namespace

layout::Costs H100Costs(int64_t head_dim) {
  const Kernels& row = *std::ranges::lower_bound(kKernels.begin(), kKernels.end() - 1, head_dim, {},
                                                 &Kernels::head_dim);
  // Selection and grouping work on 16 channels whatever the head's size.
  const double scale = static_cast<double>(head_dim) / row.head_dim;
  const double queries = kHeads * kTokens;
  const double pairs = queries * kTokens;
  return {.dense_seconds_per_pair = scale * row.dense_seconds / pairs,
          .sparse_seconds_per_pair =
              scale * (row.sparse_seconds - row.sparse_linear_seconds) / (kDensity * pairs),
          .selection_seconds_per_pair = row.selection_seconds / pairs,
          .sparse_seconds_per_query =
              (scale * row.sparse_linear_seconds + row.grouping_seconds) / queries,
          .sparse_seconds_per_key = row.part_seconds / kPartKeys};
}

double H100RestOfBlockSeconds(const ModelShape& model, double tokens) {
  return kRestOfBlockSeconds * tokens / kTokens * RestOfBlockWork(model) / RestOfBlockWork(kModel);
}

}  // namespace dsv::planner
