#include "planner/h100.h"

#include <algorithm>

namespace dsv::planner {
namespace {

// One Wan 1.3B block in bf16 with groups of 256, forward and backward. docs/scaling.md says where
// each figure comes from.
constexpr ModelShape kModel = {.heads = 12, .head_dim = 128, .ffn_dim = 8960};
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

// Multiplications for each token: six square projections, the MLP, and attention to 512 text
// tokens.
double RestOfBlockWork(const ModelShape& model) {
  return static_cast<double>(model.width()) * (6 * model.width() + 2 * model.ffn_dim + 2 * 512);
}

}  // namespace

v1::Calibration H100Calibration(int64_t head_dim) {
  const double pairs = kModel.heads * kTokens * kTokens;
  // Selection scores 16 channels whatever the head's size.
  const double scale = static_cast<double>(head_dim) / kModel.head_dim;
  v1::Calibration costs;
  costs.set_device_name("H100");
  costs.set_dense_seconds_per_pair(scale * kDenseSeconds / pairs);
  costs.set_sparse_seconds_per_pair(scale * (kSparseSeconds - kSparseLinearSeconds) /
                                    (kDensity * pairs));
  costs.set_sparse_seconds_per_query(scale * kSparseLinearSeconds / (kModel.heads * kTokens));
  costs.set_selection_seconds_per_pair(kSelectionSeconds / pairs);
  costs.set_sparse_seconds_per_key(kPartSecondsPerKey);
  const double break_even = (costs.dense_seconds_per_pair() - costs.selection_seconds_per_pair()) /
                            costs.sparse_seconds_per_pair();
  costs.set_dense_above(std::clamp(break_even, 0.0, 1.0));
  return costs;
}

double H100RestOfBlockSeconds(const ModelShape& model, double tokens) {
  return kRestOfBlockSeconds * tokens / kTokens * RestOfBlockWork(model) / RestOfBlockWork(kModel);
}

}  // namespace dsv::planner
