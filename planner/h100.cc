#include "planner/h100.h"

namespace dsv::planner {
namespace {

// One Wan 1.3B block in bf16 with groups of 256, forward and backward. docs/scaling.md says where
// each figure comes from.
const ModelShape kModel = {.heads = 12, .head_dim = 128, .ffn_dim = 8960};
constexpr double kTokens = 32768;
constexpr double kDensity = 0.1;
constexpr double kDenseSeconds = 41.55e-3;
constexpr double kSparseSeconds = 4.98e-3;
// The part of that which grows only with the tokens: listing, zeroing and converting.
constexpr double kSparseLinearSeconds = 0.51e-3;
constexpr double kSelectionSeconds = 0.42e-3;
// Selecting, listing, zeroing and converting for one group of one head, over 131,072 keys.
constexpr double kPartSecondsPerKey = 0.65e-3 / 131072;
constexpr double kRestOfBlockSeconds = 21.7e-3;

double RestOfBlockWork(const ModelShape& model) {
  return FamilyOf(model).Profile(model).multiply_adds;
}

}  // namespace

layout::Costs H100Costs(int64_t head_dim) {
  const double pairs = kModel.heads * kTokens * kTokens;
  // Selection scores 16 channels whatever the head's size.
  const double scale = static_cast<double>(head_dim) / kModel.head_dim;
  return {.dense_seconds_per_pair = scale * kDenseSeconds / pairs,
          .sparse_seconds_per_pair =
              scale * (kSparseSeconds - kSparseLinearSeconds) / (kDensity * pairs),
          .selection_seconds_per_pair = kSelectionSeconds / pairs,
          .sparse_seconds_per_query = scale * kSparseLinearSeconds / (kModel.heads * kTokens),
          .sparse_seconds_per_key = kPartSecondsPerKey};
}

double H100RestOfBlockSeconds(const ModelShape& model, double tokens) {
  return kRestOfBlockSeconds * tokens / kTokens * RestOfBlockWork(model) / RestOfBlockWork(kModel);
}

}  // namespace dsv::planner
