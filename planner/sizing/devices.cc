#include "planner/sizing/devices.h"

#include <algorithm>

namespace dsv::planner {
namespace {

// docs/predictions.md says where each figure comes from.
constexpr std::array<Device, 2> kDevices = {{
    {"H100", 78, {26.1e-3, 41.12e-3, 113e-3}, 21.7e-3},
    {"H200", 139, {25.7e-3, 41.7e-3, 114e-3}, 20.0e-3},
}};

// Attention was timed at these sizes. kDensity is the share of the keys that a sparse head used.
constexpr double kHeads = 12;
constexpr double kTokens = 32768;
constexpr double kDensity = 0.1;
const ModelShape kWanBlock = {.heads = 12, .head_dim = 128, .ffn_dim = 8960};

// The time of sparse attention's forward and backward passes together, on an H200. We use the same
// times for the H100, because the two GPUs have the same compute units.
struct SparseTimes {
  int64_t head_dim;
  double seconds;  // This includes grouping the queries and selecting their keys.
  // The part of `seconds` that is linear in the number of tokens: grouping, building key lists,
  // approximating the unselected keys, and zeroing and converting the gradient accumulators.
  double linear_seconds;
};
constexpr std::array<SparseTimes, 3> kSparseTimes = {{
    {64, 3.74e-3, 0.9e-3},
    {128, 5.11e-3, 1.23e-3},
    {256, 10.46e-3, 2.2e-3},
}};
// The part of SparseTimes::seconds spent scoring keys for selection, the same for every head size.
constexpr double kSelectionSeconds = 0.28e-3;
// Sparse attention's time per query-key pair at 100,000 tokens, divided by the time per pair at
// kTokens. We apply the factor to every clip, because clips that are split over GPUs are long.
constexpr double kLongClipFactor = 1.1;
// When a head's queries are split between ranks (GPUs), each rank spends this extra time on each of
// the head's keys. The figure comes from timing one group of queries against 131,072 keys.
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
