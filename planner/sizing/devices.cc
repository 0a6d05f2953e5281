#include "planner/sizing/devices.h"

#include <algorithm>

namespace dsv::planner {
namespace {

// docs/predictions.md says where each figure comes from.
constexpr std::array<Device, 2> kDevices = {{
    {"H100", 78, {26.1e-3, 41.12e-3, 113e-3}, 21.7e-3},
    {"H200", 139, {25.4e-3, 41.55e-3, 109e-3}, 20.1e-3},
}};

// The case that was timed.
constexpr double kHeads = 12;
constexpr double kTokens = 32768;
constexpr double kDensity = 0.1;
const ModelShape kWanBlock = {.heads = 12, .head_dim = 128, .ffn_dim = 8960};

// Sparse attention was timed on an H100. Its times are used for the H200 too, which has the same
// cores.
struct SparseTimes {
  int64_t head_dim;
  double seconds;  // This includes forming the groups of 256 queries and selecting their keys.
  // The part of that time that grows only in proportion to the tokens: grouping, the lists of keys,
  // the tail, and zeroing and converting the gradients' sums.
  double linear_seconds;
};
constexpr std::array<SparseTimes, 3> kSparseTimes = {{
    {64, 3.73e-3, 1.0e-3},
    {128, 5.49e-3, 1.70e-3},
    {256, 12.88e-3, 3.1e-3},
}};
// The part that scores the keys. It works on 16 channels whatever the head's size.
constexpr double kSelectionSeconds = 0.29e-3;
// A selected pair takes this much longer at 75,776 tokens, and the clips that need a plan are long.
constexpr double kLongClipFactor = 1.125;
// Attention for a single query group of one head took 0.65 ms with 131,072 keys. Every part of a
// head that is split between ranks pays this cost.
constexpr double kPartSecondsPerKey = 0.65e-3 / 131072;

double RestOfBlockWork(const ModelShape& model) {
  return FamilyOf(model).Profile(model).multiply_adds;
}

}  // namespace

layout::Costs Device::AttentionCosts(int64_t head_dim) const {
  const auto sparse = std::ranges::lower_bound(kSparseTimes.begin(), kSparseTimes.end() - 1,
                                               head_dim, {}, &SparseTimes::head_dim);
  const double attending = sparse->seconds - sparse->linear_seconds - kSelectionSeconds;
  const double scale = static_cast<double>(head_dim) / sparse->head_dim;
  const double queries = kHeads * kTokens;
  const double pairs = queries * kTokens;
  return {.dense_seconds_per_pair = scale * dense_seconds[sparse - kSparseTimes.begin()] / pairs,
          .sparse_seconds_per_pair = scale * kLongClipFactor * attending / (kDensity * pairs),
          .selection_seconds_per_pair = kSelectionSeconds / pairs,
          .sparse_seconds_per_query = scale * sparse->linear_seconds / queries,
          .sparse_seconds_per_key = kPartSecondsPerKey};
}

double Device::RestOfBlockSeconds(const ModelShape& model, double tokens) const {
  return rest_of_wan_block_seconds * tokens / kTokens * RestOfBlockWork(model) /
         RestOfBlockWork(kWanBlock);
}

std::span<const Device> Devices() { return kDevices; }

}  // namespace dsv::planner
