#include "kernels/selection.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {
namespace {

// The largest number of probabilities that are held in memory at once.
constexpr int64_t kChunkElements = int64_t{1} << 25;

// The keys that one segment of queries may see, concatenated in order.
struct VisibleKeys {
  at::Tensor indices;  // [visible]
  std::vector<int64_t> span_lengths;
  at::Tensor rows;     // [batch, heads, visible, rank]
  at::Tensor weights;  // [batch, heads, visible], or undefined.
  // [batch, heads, visible]: the sorted position of the query that is the same token as each key,
  // counted from the segment's start. It is out of range if that query is in another segment.
  at::Tensor places;
};

// Returns priorities, [batch, groups, visible]. The highest is selected first, and none are tied.
at::Tensor Priorities(const at::Tensor& scores, const at::Tensor& places, int64_t group_size,
                      int64_t first_group) {
  const int64_t keys = scores.size(2);
  const auto integers = scores.options().dtype(at::kLong);
  const at::Tensor group = at::arange(scores.size(1), integers) + first_group;

  const at::Tensor bits = scores.to(at::kFloat).view(at::kInt);
  at::Tensor level = (bits.bitwise_right_shift(16) - kLowestScoreBits).clamp_(0, kScoreLevels - 2);
  level.masked_fill_(places.floor_divide(group_size) == group.unsqueeze(1), kScoreLevels - 1);
  return level.to(at::kLong) * keys - at::arange(keys, integers);
}

// Returns VisibleKeys::places. `known` has the sorted positions of the caller's queries.
at::Tensor OwnPlaces(const at::Tensor& indices, const at::Tensor& known,
                     const QuerySegment& segment) {
  const Span& own = segment.places;
  at::Tensor places = indices - segment.first_key + own.begin;
  if (known.defined()) {
    const at::Tensor rows = places.clamp(0, known.size(2) - 1);
    places = known.index_select(2, rows).masked_fill_(rows != places, -1);
  }
  return places.masked_fill_(places >= own.end, -1) - own.begin;
}

VisibleKeys KeysSeenBy(const QuerySegment& segment, const at::Tensor& keys,
                       const SelectionHints& hints) {
  VisibleKeys seen = {.indices = IndicesIn(segment.visible, keys)};
  for (const Span& span : segment.visible) seen.span_lengths.push_back(span.size());
  seen.rows = keys.index_select(2, seen.indices);
  if (hints.key_weights.defined()) seen.weights = hints.key_weights.index_select(2, seen.indices);
  seen.places =
      OwnPlaces(seen.indices, hints.query_places, segment).expand(seen.rows.sizes().slice(0, 3));
  return seen;
}

// Returns the selection of one segment's groups, given only that segment's `query_means`.
at::Tensor SelectInSegment(const at::Tensor& query_means, const at::Tensor& keys,
                           at::IntArrayRef key_counts, int64_t group_size, double scale,
                           const SelectionHints& hints, const QuerySegment& segment) {
  const VisibleKeys seen = KeysSeenBy(segment, keys, hints);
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
      const at::Tensor scores =
          GroupScores(means, seen.rows.narrow(1, head, 1), group_size, scale, seen.span_lengths)
              .squeeze(1);
      if (seen.weights.defined()) scores.mul_(seen.weights.narrow(1, head, 1));
      const at::Tensor priorities =
          Priorities(scores, seen.places.narrow(1, head, 1), group_size, first);
      const at::Tensor best =
          seen.indices.take(std::get<1>(priorities.topk(key_counts[head], -1, true, false)));
      const at::Tensor selected =
          at::zeros({scores.size(0), scores.size(1), keys.size(2)}, keys.options().dtype(at::kBool))
              .scatter_(-1, best, true);
      selection.select(1, head).slice(1, first, first + chunk).copy_(PackSelection(selected));
    }
  }
  return selection;
}

// Selects for queries that see every key, of which the caller holds those from `first_query` on.
at::Tensor SelectInClip(const at::Tensor& query_means, const at::Tensor& keys,
                        at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                        double scale, SelectionHints hints) {
  // `query_places` may be offset by a multiple of kCell, so count from the first query's cell.
  if (at::Tensor& places = hints.query_places; places.defined()) {
    places = at::arange(places.size(2), places.options()).floor_divide(kCell) * kCell +
             places.remainder(kCell);
  }
  const int64_t first_place = first_query % kCell;
  const int64_t groups = CeilDiv(query_means.size(2) * kQueryRun, group_size);
  return SelectInSegment(query_means, keys, key_counts, group_size, scale, hints,
                         {.places = {first_place, first_place + groups * group_size},
                          .first_key = first_query,
                          .visible = {{0, keys.size(2)}}});
}

}  // namespace

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints, const Segments& segments) {
  if (segments.empty()) {
    return SelectInClip(query_means, keys, key_counts, group_size, first_query, scale, hints);
  }
  std::vector<at::Tensor> parts;
  int64_t first_mean = 0;
  for (const QuerySegment& segment : segments.queries) {
    const int64_t means = CeilDiv(segment.places.size(), kQueryRun);
    const auto counts = key_counts.slice(parts.size() * keys.size(1), keys.size(1));
    parts.push_back(SelectInSegment(query_means.narrow(2, first_mean, means), keys, counts,
                                    group_size, scale, hints, segment));
    first_mean += means;
  }
  return at::cat(parts, 2);
}

}  // namespace dsv::kernels::twins
