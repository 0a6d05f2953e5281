#include "kernels/selection.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {
namespace {

// The most probabilities that are held at once.
constexpr int64_t kChunkElements = int64_t{1} << 25;

// [batch, groups, keys]: higher is selected first, and no two keys of a group are equal.
at::Tensor Priorities(const at::Tensor& scores, const at::Tensor& places, int64_t group_size,
                      int64_t first_query) {
  const int64_t keys = scores.size(2);
  const auto integers = scores.options().dtype(at::kLong);
  const at::Tensor index = at::arange(keys, integers);
  const at::Tensor group = at::arange(scores.size(1), integers) + first_query / group_size;

  const at::Tensor bits = scores.to(at::kFloat).view(at::kInt);
  at::Tensor level = (bits.bitwise_right_shift(16) - kLowestScoreBits).clamp_(0, kScoreLevels - 2);
  level.masked_fill_(places.floor_divide(group_size) == group.unsqueeze(1), kScoreLevels - 1);
  return level.to(at::kLong) * keys - index;
}

// [batch, heads, keys]: the place in the clip of each key's own query, or -1 if that is not known.
at::Tensor PlacesOf(const at::Tensor& keys, const at::Tensor& known, int64_t first_query) {
  const at::Tensor index = at::arange(keys.size(2), keys.options().dtype(at::kLong));
  if (!known.defined()) return index.expand(keys.sizes().slice(0, 3));
  const int64_t first = first_query / kCell * kCell;
  const at::Tensor cell_starts = index.narrow(0, first, known.size(2)).floor_divide(kCell) * kCell;
  return at::constant_pad_nd(cell_starts + known.remainder(kCell),
                             {first, keys.size(2) - first - known.size(2)}, -1);
}

}  // namespace

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints) {
  const at::Tensor places = PlacesOf(keys, hints.query_places, first_query);
  const int64_t means_per_group = group_size / kQueryRun;
  const int64_t groups = CeilDiv(query_means.size(2), means_per_group);
  const int64_t group_elements =
      std::max<int64_t>(1, keys.size(0) * keys.size(2)) * means_per_group;
  const int64_t chunk = std::max<int64_t>(1, kChunkElements / group_elements);
  at::Tensor selection =
      at::empty({keys.size(0), keys.size(1), groups, CeilDiv(keys.size(2), kKeyRun)},
                keys.options().dtype(at::kLong));

  for (int64_t head = 0; head < keys.size(1); ++head) {
    for (int64_t first = 0; first < groups; first += chunk) {
      const at::Tensor means =
          query_means.narrow(1, head, 1)
              .slice(2, first * means_per_group, (first + chunk) * means_per_group);
      const at::Tensor scores = GroupScores(means, keys.narrow(1, head, 1), group_size, scale);
      if (hints.key_weights.defined())
        scores.mul_(hints.key_weights.narrow(1, head, 1).unsqueeze(2));
      const at::Tensor priorities = Priorities(scores.squeeze(1), places.narrow(1, head, 1),
                                               group_size, first_query + first * group_size);
      const at::Tensor best = std::get<1>(priorities.topk(key_counts[head], -1, true, false));
      const at::Tensor selected = at::zeros_like(priorities, at::kBool).scatter_(-1, best, true);
      selection.select(1, head).slice(1, first, first + chunk).copy_(PackSelection(selected));
    }
  }
  return selection;
}

}  // namespace dsv::kernels::twins
