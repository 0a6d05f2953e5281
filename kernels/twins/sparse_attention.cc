#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "kernels/selection.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Returns the rows that one head's query groups gather from: the keys or values, the tail (the mean
// of each run of 64 keys), and a row of zeros that pads short lists of keys.
at::Tensor Table(const at::Tensor& rows, const at::Tensor& given_tail, const SparsePattern& pattern,
                 int64_t batch, int64_t head) {
  const auto options = rows.options().dtype(AccumulateType(rows));
  const at::Tensor own = rows[batch][pattern.KeyHead(head)].to(options);
  std::vector<at::Tensor> parts = {own};
  if (given_tail.defined()) {
    parts.push_back(given_tail[batch][head].to(options));
  } else if (pattern.tail) {
    const at::Tensor ordered = pattern.key_order.defined()
                                   ? own.index_select(0, pattern.key_order[batch][head])
                                   : own.narrow(0, 0, own.size(0) - pattern.global_keys());
    parts.push_back(
        RunMeans(ordered.expand({1, 1, -1, -1}), kKeyRun, pattern.segments.key_lengths)[0][0]);
  }
  parts.push_back(at::zeros({1, rows.size(3)}, options));
  return at::cat(parts);
}

// How many keys each run holds; the last of each key segment may be short.
at::Tensor RunLengths(const SparsePattern& pattern, int64_t keys) {
  const auto options = pattern.selection.options();
  std::vector<at::Tensor> parts;
  for (const int64_t length :
       LengthsOrWhole(pattern.segments.key_lengths, keys - pattern.global_keys())) {
    parts.push_back((length - at::arange(0, length, kKeyRun, options)).clamp_max(kKeyRun));
  }
  return at::cat(parts);
}

// Returns one head's permutation of rows, or the identity if `order` is undefined.
at::Tensor OrderOf(const at::Tensor& order, const at::Tensor& rows, int64_t count, int64_t batch,
                   int64_t head) {
  return order.defined() ? order[batch][head].to(at::kLong)
                         : at::arange(count, rows.options().dtype(at::kLong));
}

// Describes how one head's keys are divided into runs.
struct Runs {
  at::Tensor lengths;
  at::Tensor of_key;  // The run of each key that is not global.

  Runs(const SparsePattern& pattern, int64_t keys, int64_t batch, int64_t head)
      : lengths(RunLengths(pattern, keys)) {
    const int64_t grid_keys = keys - pattern.global_keys();
    of_key = at::repeat_interleave(lengths, std::optional(grid_keys))
                 .take(OrderOf(pattern.key_places, lengths, grid_keys, batch, head));
  }
};

// The slope matrix (see kernels/sparse_attention.h) of one head and query segment. `keys` and
// `values` come from Table.
struct Slope {
  at::Tensor sample;  // The rows of the sampled keys.
  at::Tensor means;   // The rows of their runs' means.
  at::Tensor factor, key_residuals, value_residuals, matrix, gradient;

  Slope(const at::Tensor& keys, const at::Tensor& values, const Runs& runs,
        const std::vector<int64_t>& sampled, const at::Tensor& gain)
      : sample(at::tensor(sampled).to(keys.device())),
        means(runs.of_key.take(sample) + (keys.size(0) - 1 - runs.lengths.size(0))),
        factor(gain / sample.size(0)),
        key_residuals(keys.index_select(0, sample) - keys.index_select(0, means)),
        value_residuals(values.index_select(0, sample) - values.index_select(0, means)),
        matrix(key_residuals.mT().mm(value_residuals).mul_(factor)),
        gradient(at::zeros_like(matrix)) {}

  // Backpropagates `gradient` into the gradients of the key table and the value table.
  void AddGradient(const at::Tensor& of_keys, const at::Tensor& of_values) const {
    const auto add = [&](const at::Tensor& table, const at::Tensor& rows) {
      table.index_add_(0, sample, rows).index_add_(0, means, rows, -1);
    };
    add(of_keys, value_residuals.mm(gradient.mT() * factor));
    add(of_values, key_residuals.mm(gradient * factor));
  }
};

// Returns the slope of each query segment, or none if the tail has no gains.
std::vector<Slope> SlopesOf(const at::Tensor& query, const at::Tensor& keys,
                            const at::Tensor& values, const Runs& runs,
                            const SparsePattern& pattern, int64_t batch, int64_t head) {
  std::vector<Slope> slopes;
  if (!pattern.tail_gains.defined()) return slopes;
  const Segments segments = pattern.segments.OrWhole(pattern.Places(query), runs.of_key.size(0));
  const at::Tensor gains =
      pattern.tail_gains[batch].select(1, head).select(1, 2) * pattern.ScaleFor(query);
  for (const QuerySegment& segment : segments.queries) {
    slopes.emplace_back(keys, values, runs, SlopeSample(segments, segment),
                        gains[std::ssize(slopes)]);
  }
  return slopes;
}

// What one head's groups in a query segment may gather.
struct Visible {
  at::Tensor keys;    // The keys that are not global.
  at::Tensor runs;    // Undefined if there is no tail.
  at::Tensor global;  // The clip's mask of global keys.
  at::Tensor gains;   // The head's row of the tail's gains, if there are any.
  int64_t capacity;   // The most keys that a group may select.
};

// Consecutive groups of one head, with equally many queries each.
struct Chunk {
  int64_t segment;  // The index of their query segment.
  int64_t groups;
  int64_t queries_per_group;
  int64_t first_of_tail = 0;  // The tail's entries start here, and end each list.
  at::Tensor queries;         // The queries' row indices.
  at::Tensor rows;            // [groups * list], into the head's Table.
  at::Tensor bias;            // [groups, 1, list]

  // Queries gathers this chunk's rows as [groups, queries_per_group, ...]; Store writes them back.
  at::Tensor Queries(const at::Tensor& all) const {
    return all.index_select(0, queries).unflatten(0, {groups, queries_per_group});
  }
  void Store(const at::Tensor& all, const at::Tensor& own) const {
    all.index_copy_(0, queries, own.flatten(0, 1).to(all.scalar_type()));
  }
  at::Tensor OfTail(const at::Tensor& by_entry) const { return by_entry.slice(2, first_of_tail); }
  at::Tensor Gather(const at::Tensor& table) const {
    return table.index_select(0, rows).view({groups, bias.size(2), table.size(1)});
  }
};

// Fills in a chunk's lists from its groups' part of the selection.
void ListKeys(const at::Tensor& words, const Visible& visible, const Runs& runs,
              at::ScalarType type, Chunk& chunk) {
  const int64_t grid_keys = runs.of_key.size(0);
  const int64_t keys = grid_keys + visible.global.size(0);
  const int64_t padding_row = keys + (visible.runs.defined() ? runs.lengths.size(0) : 0);
  const at::Tensor selected = UnpackSelection(words, grid_keys).index_select(1, visible.keys);
  const at::Tensor counts = selected.cumsum(1);
  at::_assert_async((counts.select(1, -1) <= visible.capacity).all(),
                    "sparse_attention: a group selects more keys than its head's key_counts");

  // Keys that are not selected land in a spare first column.
  at::Tensor rows = at::full({chunk.groups, visible.capacity + 1}, padding_row, words.options())
                        .scatter_(1, counts * selected, visible.keys.expand_as(counts))
                        .slice(1, 1);
  const at::Tensor global_rows =
      at::arange(grid_keys, keys, words.options()).masked_fill_(~visible.global, padding_row);
  rows = at::cat({rows, global_rows.expand({chunk.groups, -1})}, 1);
  at::Tensor bias = at::zeros_like(rows, type).masked_fill_(rows == padding_row, -kInfinity);
  chunk.first_of_tail = rows.size(1);
  if (visible.runs.defined()) {
    const at::Tensor left_out =
        runs.lengths.repeat({chunk.groups, 1})
            .index_add_(1, runs.of_key.take(visible.keys), selected.to(at::kLong), -1)
            .index_select(1, visible.runs);
    rows = at::cat({rows, (keys + visible.runs).expand_as(left_out)}, 1);
    at::Tensor of_tail = left_out.to(type).log();
    if (visible.gains.defined()) {
      const at::Tensor shares = left_out.clamp_min(1).to(type) / runs.lengths.take(visible.runs);
      of_tail.add_(visible.gains[0]).addcmul_(shares.log(), visible.gains[1]);
    }
    bias = at::cat({bias, of_tail}, 1);
  }
  chunk.rows = rows.flatten();
  chunk.bias = bias.unsqueeze(1);
}

Visible VisibleTo(const QuerySegment& segment, const Segments& segments,
                  const SparsePattern& pattern, int64_t batch, int64_t head) {
  const at::Tensor& like = pattern.selection;
  std::vector<Span> runs = segment.visible;
  for (Span& span : runs) span = segments.RunsOf(span);
  return {.keys = IndicesIn(segment.visible, like),
          .runs = pattern.tail ? IndicesIn(runs, like) : at::Tensor(),
          .global = pattern.global_mask.defined() ? pattern.global_mask[batch]
                                                  : at::empty({0}, like.options().dtype(at::kBool)),
          .gains = pattern.tail_gains.defined()
                       ? pattern.tail_gains[batch][&segment - segments.queries.data()][head]
                       : at::Tensor(),
          // An empty list would leave the softmax nothing to reduce over.
          .capacity = std::max<int64_t>(1, pattern.key_counts[head])};
}

template <typename Visit>
void ForEachChunk(const at::Tensor& query, const Runs& runs, const SparsePattern& pattern,
                  int64_t batch, int64_t head, const Visit& visit) {
  // A CPU needs small chunks, whose logits stay in cache. A GPU needs large ones, to save launches.
  const int64_t chunk_elements = int64_t{1} << (query.is_cpu() ? 18 : 26);
  const int64_t size = pattern.group_size;
  const at::Tensor words = pattern.selection[batch][head];
  const at::Tensor order = OrderOf(pattern.query_order, query, query.size(2), batch, head);
  const Segments segments = pattern.segments.OrWhole(order.size(0), runs.of_key.size(0));

  int64_t group = 0;
  for (const QuerySegment& segment : segments.queries) {
    Visible visible = VisibleTo(segment, segments, pattern, batch, head);
    // A list's length affects the rounding, so it must not depend on what other segments select.
    if (query.is_cpu() && !pattern.segments.empty()) {
      const at::Tensor own = words.narrow(0, group, CeilDiv(segment.places.size(), size));
      const auto most = UnpackSelection(own, runs.of_key.size(0)).sum(1).max().item<int64_t>();
      visible.capacity = std::clamp<int64_t>(most, 1, visible.capacity);
    }
    const int64_t list =
        visible.capacity + pattern.global_keys() + (pattern.tail ? visible.runs.size(0) : 0);
    const int64_t most_groups = std::max<int64_t>(1, chunk_elements / (size * list));
    for (int64_t first = segment.places.begin; first < segment.places.end;) {
      const int64_t left = segment.places.end - first;
      Chunk chunk{.segment = &segment - segments.queries.data(),
                  .groups = std::clamp<int64_t>(left / size, 1, most_groups),
                  .queries_per_group = std::min(size, left)};
      chunk.queries = order.narrow(0, first, chunk.groups * chunk.queries_per_group);
      ListKeys(words.narrow(0, group, chunk.groups), visible, runs, AccumulateType(query), chunk);
      visit(chunk);
      first += chunk.groups * chunk.queries_per_group;
      group += chunk.groups;
    }
  }
}

// Replaces -inf by 0. A query with no keys has that offset, and subtracting it would give NaN.
at::Tensor Finite(const at::Tensor& offset) { return offset.masked_fill(offset.isneginf(), 0); }

// Returns one head's log-sum-exp as [1 or 2, queries].
at::Tensor LogSums(const AttentionOutput& forward, int64_t batch, int64_t head) {
  return at::atleast_2d(forward.log_sum_exp.select(-3, batch).select(-2, head));
}

// Adds the gradient of a head's Table to `rows`, which is [keys, dim]. The tail's gradient goes to
// `given_tail` if that is defined, and is otherwise divided evenly among each run's rows.
void AddGradient(const at::Tensor& table, const Runs& runs, const at::Tensor& rows,
                 const at::Tensor& given_tail) {
  rows.add_(table.narrow(0, 0, rows.size(0)));
  const at::Tensor of_tail = table.slice(0, rows.size(0), -1);
  if (given_tail.defined()) {
    given_tail.copy_(of_tail);
  } else if (of_tail.size(0) > 0) {
    const at::Tensor share = of_tail / runs.lengths.unsqueeze(1);
    rows.narrow(0, 0, runs.of_key.size(0)).add_(share.index_select(0, runs.of_key));
  }
}

}  // namespace

AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern) {
  const at::ScalarType wide = AccumulateType(query);
  const double scale = pattern.ScaleFor(query);
  AttentionOutput result = EmptyOutput(query, pattern);

  for (int64_t batch = 0; batch < query.size(0); ++batch) {
    for (int64_t head = 0; head < query.size(1); ++head) {
      const at::Tensor queries = query[batch][head].to(wide);
      const at::Tensor keys = Table(key, pattern.tail_key, pattern, batch, head);
      const at::Tensor values = Table(value, pattern.tail_value, pattern, batch, head);
      const Runs runs(pattern, key.size(2), batch, head);
      const std::vector<Slope> slopes = SlopesOf(query, keys, values, runs, pattern, batch, head);
      const at::Tensor log_sums = LogSums(result, batch, head);
      ForEachChunk(query, runs, pattern, batch, head, [&](const Chunk& chunk) {
        const at::Tensor q = chunk.Queries(queries);
        at::Tensor weights = at::baddbmm(chunk.bias, q, chunk.Gather(keys).mT(), 1, scale);
        const at::Tensor peak = Finite(weights.amax(2, true));
        const at::Tensor total = weights.sub_(peak).exp_().sum(2, true);
        chunk.Store(log_sums[0], (peak + total.log()).squeeze(2));
        const at::Tensor sum = at::bmm(weights, chunk.Gather(values));
        if (!slopes.empty()) {
          const at::Tensor of_tail = chunk.OfTail(weights).sum(2, true);
          chunk.Store(log_sums[1], (peak + of_tail.log()).squeeze(2));
          sum.addcmul_(of_tail, q.matmul(slopes[chunk.segment].matrix));
        }
        // The largest logit has a weight of 1, so the clamp affects only a query with no keys.
        chunk.Store(result.output[batch][head], sum.div_(total.clamp_min(1)));
      });
    }
  }
  return result;
}

AttentionGradients SparseAttentionBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const SparsePattern& pattern,
                                           const AttentionOutput& forward) {
  const at::ScalarType wide = AccumulateType(query);
  const double scale = pattern.ScaleFor(query);
  AttentionGradients result = EmptyGradients(query, key, value, pattern);
  // Several heads may share one head of K and V, so these gradients are rounded only at the end.
  const at::Tensor key_gradient = at::zeros_like(key, wide);
  const at::Tensor value_gradient = at::zeros_like(value, wide);

  for (int64_t batch = 0; batch < query.size(0); ++batch) {
    for (int64_t head = 0; head < query.size(1); ++head) {
      const at::Tensor queries = query[batch][head].to(wide);
      const at::Tensor upstream = output_gradient[batch][head].to(wide);
      const at::Tensor offset = Finite(LogSums(forward, batch, head)[0]).unsqueeze(1);
      const at::Tensor delta = (upstream * forward.output[batch][head]).sum(1, true);
      const at::Tensor keys = Table(key, pattern.tail_key, pattern, batch, head);
      const at::Tensor values = Table(value, pattern.tail_value, pattern, batch, head);
      const Runs runs(pattern, key.size(2), batch, head);
      const std::vector<Slope> slopes = SlopesOf(query, keys, values, runs, pattern, batch, head);
      at::Tensor key_sums = at::zeros_like(keys);
      at::Tensor value_sums = at::zeros_like(values);

      ForEachChunk(query, runs, pattern, batch, head, [&](const Chunk& chunk) {
        const at::Tensor q = chunk.Queries(queries);
        const at::Tensor k = chunk.Gather(keys);
        const at::Tensor d_output = chunk.Queries(upstream);
        const at::Tensor weights =
            at::baddbmm(chunk.bias, q, k.mT(), 1, scale).sub_(chunk.Queries(offset)).exp_();
        const at::Tensor d_logits = at::bmm(d_output, chunk.Gather(values).mT());
        const at::Tensor d_query = at::zeros_like(q);
        if (!slopes.empty()) {
          const Slope& slope = slopes[chunk.segment];
          const at::Tensor share = chunk.OfTail(weights).sum(2, true);
          const at::Tensor through_slope = d_output.matmul(slope.matrix.mT());
          chunk.OfTail(d_logits).add_((through_slope * q).sum(2, true));
          d_query.addcmul_(share, through_slope);
          slope.gradient.addmm_((share * q).flatten(0, 1).mT(), d_output.flatten(0, 1));
        }
        d_logits.sub_(chunk.Queries(delta)).mul_(weights);
        chunk.Store(result.query[batch][head], d_query.baddbmm_(d_logits, k, 1, scale));
        key_sums.index_add_(0, chunk.rows, at::bmm(d_logits.mT(), q).flatten(0, 1));
        value_sums.index_add_(0, chunk.rows, at::bmm(weights.mT(), d_output).flatten(0, 1));
      });
      key_sums.mul_(scale);
      for (const Slope& slope : slopes) slope.AddGradient(key_sums, value_sums);
      const int64_t key_head = pattern.KeyHead(head);
      const auto of_head = [&](const at::Tensor& tail) {
        return tail.defined() ? tail[batch][head] : tail;
      };
      AddGradient(key_sums, runs, key_gradient[batch][key_head], of_head(result.tail_key));
      AddGradient(value_sums, runs, value_gradient[batch][key_head], of_head(result.tail_value));
    }
  }
  result.key.copy_(key_gradient);
  result.value.copy_(value_gradient);
  return result;
}

}  // namespace dsv::kernels::twins
