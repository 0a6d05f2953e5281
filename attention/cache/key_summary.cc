#include "attention/cache/key_summary.h"

#include <ATen/ATen.h>

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "kernels/selection.h"

namespace dsv::attention {
namespace {

using sparsity::Scoring;

constexpr std::array kFields = {&KeySummary::features, &KeySummary::weights,
                                &KeySummary::order,    &KeySummary::places,
                                &KeySummary::tail_key, &KeySummary::tail_value};

bool HoldsIndices(const at::Tensor& tensor) { return tensor.scalar_type() == at::kInt; }

at::Tensor TailOf(const at::Tensor& rows, const at::Tensor& order, int64_t heads,
                  const at::Tensor& destination) {
  if (rows.size(1) == heads) return kernels::KeyMeans(rows, order, destination);
  // Query heads that share a key head each sort the keys differently. To avoid copying the keys,
  // each key head becomes a batch entry, in which every query head has a view of the same keys.
  const int64_t sharing = heads / rows.size(1);
  const auto by_key_head = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.unflatten(1, {-1, sharing}).flatten(0, 1) : tensor;
  };
  const at::Tensor shared = rows.flatten(0, 1).unsqueeze(1).expand({-1, sharing, -1, -1});
  const at::Tensor means = kernels::KeyMeans(shared, by_key_head(order), by_key_head(destination));
  return destination.defined() ? destination
                               : means.reshape({rows.size(0), heads, -1, rows.size(3)});
}

// Concatenates the tensor `field` of every part along the tokens. If the tensor holds indices, they
// are shifted so that they count from the start of the first part.
template <typename Part, typename Field>
at::Tensor Joined(std::span<const Part> parts, Field field) {
  std::vector<at::Tensor> tensors;
  int64_t rows = 0;
  for (const Part& part : parts) {
    const at::Tensor& tensor = std::invoke(field, part);
    if (!tensor.defined() || parts.size() == 1) return tensor;
    tensors.push_back(rows > 0 && HoldsIndices(tensor) ? tensor + rows : tensor);
    rows += tensor.size(2);
  }
  return at::cat(tensors, 2);
}

}  // namespace

KeySummary Summarise(const Scoring& scoring, const at::Tensor& key, const at::Tensor& value,
                     bool tail, const KeySummary& destination) {
  KeySummary summary = {.features = scoring.keys,
                        .weights = scoring.key_weights,
                        .order = scoring.groups.key_order,
                        .places = scoring.groups.key_places};
  if (tail) {
    summary.tail_key = TailOf(key, summary.order, scoring.keys.size(1), destination.tail_key);
    summary.tail_value = TailOf(value, summary.order, scoring.keys.size(1), destination.tail_value);
  }
  return summary;
}

KeySummary Join(std::span<const KeySummary> parts) {
  KeySummary joined;
  for (const auto field : kFields) joined.*field = Joined(parts, field);
  return joined;
}

KeySummary ViewOfLast(const KeySummary& joined, const KeySummary& last) {
  KeySummary view;
  for (const auto field : kFields) {
    if ((last.*field).defined()) view.*field = (joined.*field).slice(2, -(last.*field).size(2));
  }
  return view;
}

void Overwrite(const KeySummary& view, const KeySummary& part, int64_t first_key) {
  for (const auto field : kFields) {
    const at::Tensor& from = part.*field;
    at::Tensor to = view.*field;
    if (from.is_same(to)) continue;  // Both are undefined, or Summarise has already written here.
    if (HoldsIndices(from)) {
      at::add_out(to, from, first_key);
    } else {
      to.copy_(from);
    }
  }
}

Scoring JoinScorings(std::span<const Scoring> own, const KeySummary& keys,
                     std::vector<int64_t> key_lengths, const std::vector<kernels::Span>& spans) {
  Scoring joined = {
      .query_means = Joined(own, &Scoring::query_means),
      .keys = keys.features,
      .scale = own[0].scale,
      .groups = {.query_order = Joined(own, [](const Scoring& s) { return s.groups.query_order; }),
                 .query_places =
                     Joined(own, [](const Scoring& s) { return s.groups.query_places; }),
                 .key_order = keys.order,
                 .key_places = keys.places},
      .key_weights = keys.weights,
      .segments = {.key_lengths = std::move(key_lengths)}};

  int64_t earlier_keys = keys.features.size(2);
  for (const Scoring& part : own) earlier_keys -= part.keys.size(2);
  kernels::Span places;
  for (const Scoring& part : own) {
    places = {places.end, places.end + part.keys.size(2)};
    joined.segments.queries.push_back({places, earlier_keys + places.begin, spans});
  }
  return joined;
}

}  // namespace dsv::attention
