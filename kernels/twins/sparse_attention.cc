#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "kernels/selection.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The rows that one head's groups gather from: the keys, the tail, and a row of zeros that pads
// short lists.
at::Tensor Table(const at::Tensor& rows, const at::Tensor& tail, int64_t batch, int64_t head) {
  const auto options = rows.options().dtype(AccumulateType(rows));
  std::vector<at::Tensor> parts = {rows[batch][head].to(options)};
  if (tail.defined()) parts.push_back(tail[batch][head].to(options));
  parts.push_back(at::zeros({1, rows.size(3)}, options));
  return at::cat(parts);
}

at::Tensor TailOf(const at::Tensor& rows, const at::Tensor& given, const SparsePattern& pattern) {
  if (!pattern.tail || given.defined()) return given;
  const at::Tensor of_grid = rows.narrow(2, 0, rows.size(2) - pattern.global_keys());
  return RunMeans(InOrder(of_grid.to(AccumulateType(rows)), pattern.key_order), kKeyRun);
}

// How many keys each run holds; the last may be short.
at::Tensor RunLengths(int64_t keys, const at::TensorOptions& options) {
  return (keys - at::arange(0, keys, kKeyRun, options.dtype(at::kLong))).clamp_max(kKeyRun);
}

// One head's part of an order or of its inverse.
at::Tensor OrderOf(const at::Tensor& order, const at::Tensor& rows, int64_t count, int64_t batch,
                   int64_t head) {
  return order.defined() ? order[batch][head].to(at::kLong)
                         : at::arange(count, rows.options().dtype(at::kLong));
}

// The tail's run for each of one head's keys that has one.
at::Tensor RunOfKey(const SparsePattern& pattern, int64_t keys, int64_t batch, int64_t head) {
  return OrderOf(pattern.key_places, pattern.selection, keys - pattern.global_keys(), batch, head)
      .floor_divide(kKeyRun);
}

// Consecutive groups of one head, with equally many queries each.
struct Chunk {
  int64_t groups;
  int64_t queries_per_group;
  at::Tensor queries;  // Their rows.
  at::Tensor rows;     // [groups * list], into the head's Table.
  at::Tensor bias;     // [groups, 1, list]

  // [queries, ...] to this chunk's [groups, queries_per_group, ...], and back.
  at::Tensor Queries(const at::Tensor& all) const {
    return all.index_select(0, queries).unflatten(0, {groups, queries_per_group});
  }
  void Store(const at::Tensor& all, const at::Tensor& own) const {
    all.index_copy_(0, queries, own.flatten(0, 1).to(all.scalar_type()));
  }
  at::Tensor Gather(const at::Tensor& table) const {
    return table.index_select(0, rows).view({groups, bias.size(2), table.size(1)});
  }
};

// Fills in a chunk's lists from its groups' part of the selection. `global` is one clip's mask.
void ListKeys(const at::Tensor& words, const at::Tensor& global, const at::Tensor& run_of_key,
              int64_t keys, int64_t capacity, bool tail, at::ScalarType type, Chunk& chunk) {
  const int64_t grid_keys = keys - global.size(0);
  const int64_t runs = words.size(1);
  const int64_t padding_row = keys + (tail ? runs : 0);
  const at::Tensor selected = UnpackSelection(words, grid_keys);
  const at::Tensor counts = selected.cumsum(1);
  at::_assert_async((counts.select(1, -1) <= capacity).all(),
                    "sparse_attention: a group selects more keys than its head's key_counts");

  // Keys that are not selected land in a spare first column.
  const at::Tensor index = at::arange(grid_keys, words.options()).expand_as(counts);
  at::Tensor rows = at::full({chunk.groups, capacity + 1}, padding_row, words.options())
                        .scatter_(1, counts * selected, index)
                        .slice(1, 1);
  const at::Tensor global_rows =
      at::arange(grid_keys, keys, words.options()).masked_fill_(~global, padding_row);
  rows = at::cat({rows, global_rows.expand({chunk.groups, -1})}, 1);
  at::Tensor bias = at::zeros_like(rows, type).masked_fill_(rows == padding_row, -kInfinity);
  if (tail) {
    const at::Tensor left_out =
        RunLengths(grid_keys, words.options()) -
        at::zeros_like(words).index_add_(1, run_of_key, selected.to(at::kLong));
    rows = at::cat({rows, at::arange(keys, keys + runs, words.options()).expand_as(left_out)}, 1);
    bias = at::cat({bias, left_out.to(type).log()}, 1);
  }
  chunk.rows = rows.flatten();
  chunk.bias = bias.unsqueeze(1);
}

template <typename Visit>
void ForEachChunk(const at::Tensor& query, int64_t keys, const SparsePattern& pattern,
                  int64_t batch, int64_t head, const Visit& visit) {
  // On a CPU the logits should stay in cache; on a GPU launches cost more than memory.
  const int64_t chunk_elements = int64_t{1} << (query.is_cpu() ? 18 : 26);
  const int64_t size = pattern.group_size;
  // An empty list would leave the softmax nothing to reduce over.
  const int64_t capacity = std::max<int64_t>(1, pattern.key_counts[head]);
  const int64_t list =
      capacity + pattern.global_keys() + (pattern.tail ? CeilDiv(keys, kKeyRun) : 0);
  const int64_t most_groups = std::max<int64_t>(1, chunk_elements / (size * list));
  const at::Tensor words = pattern.selection[batch][head];
  const at::Tensor global = pattern.global_mask.defined()
                                ? pattern.global_mask[batch]
                                : at::empty({0}, words.options().dtype(at::kBool));

  const at::Tensor run_of_key = RunOfKey(pattern, keys, batch, head);
  const at::Tensor order = OrderOf(pattern.query_order, query, query.size(2), batch, head);

  for (int64_t first = 0; first < order.size(0);) {
    const int64_t left = order.size(0) - first;
    Chunk chunk{.groups = std::clamp<int64_t>(left / size, 1, most_groups),
                .queries_per_group = std::min(size, left)};
    chunk.queries = order.narrow(0, first, chunk.groups * chunk.queries_per_group);
    ListKeys(words.narrow(0, first / size, chunk.groups), global, run_of_key, keys, capacity,
             pattern.tail, AccumulateType(query), chunk);
    visit(chunk);
    first += chunk.groups * chunk.queries_per_group;
  }
}

// What to subtract from logits; a query with no keys has -inf, and must not come to NaN.
at::Tensor Finite(const at::Tensor& offset) { return offset.masked_fill(offset.isneginf(), 0); }

// Splits the gradient of a head's Table. A tail made of these rows' means passes its share back.
void StoreGradient(const at::Tensor& table, const SparsePattern& pattern, int64_t batch,
                   int64_t head, const at::Tensor& rows, const at::Tensor& given_tail) {
  const int64_t keys = rows.size(2);
  at::Tensor own = table.narrow(0, 0, keys);
  const at::Tensor of_tail = table.slice(0, keys, -1);
  if (given_tail.defined()) {
    given_tail[batch][head].copy_(of_tail);
  } else if (pattern.tail) {
    const int64_t grid_keys = keys - pattern.global_keys();
    const at::Tensor share = of_tail / RunLengths(grid_keys, table.options()).unsqueeze(1);
    own.narrow(0, 0, grid_keys).add_(share.index_select(0, RunOfKey(pattern, keys, batch, head)));
  }
  rows[batch][head].copy_(own);
}

}  // namespace

AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern) {
  const at::ScalarType wide = AccumulateType(query);
  const double scale = pattern.ScaleFor(query);
  const at::Tensor tail_key = TailOf(key, pattern.tail_key, pattern);
  const at::Tensor tail_value = TailOf(value, pattern.tail_value, pattern);
  AttentionOutput result = EmptyOutput(query, pattern);

  for (int64_t batch = 0; batch < query.size(0); ++batch) {
    for (int64_t head = 0; head < query.size(1); ++head) {
      const at::Tensor queries = query[batch][head].to(wide);
      const at::Tensor keys = Table(key, tail_key, batch, head);
      const at::Tensor values = Table(value, tail_value, batch, head);
      ForEachChunk(query, key.size(2), pattern, batch, head, [&](const Chunk& chunk) {
        at::Tensor weights =
            at::baddbmm(chunk.bias, chunk.Queries(queries), chunk.Gather(keys).mT(), 1, scale);
        const at::Tensor peak = Finite(weights.amax(2, true));
        const at::Tensor total = weights.sub_(peak).exp_().sum(2, true);
        // The peak's own weight is 1, so only an empty list's total is raised.
        chunk.Store(result.output[batch][head],
                    at::bmm(weights, chunk.Gather(values)).div_(total.clamp_min(1)));
        chunk.Store(result.log_sum_exp[batch][head], (peak + total.log()).squeeze(2));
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
  const at::Tensor tail_key = TailOf(key, pattern.tail_key, pattern);
  const at::Tensor tail_value = TailOf(value, pattern.tail_value, pattern);
  AttentionGradients result = EmptyGradients(query, key, value, pattern);

  for (int64_t batch = 0; batch < query.size(0); ++batch) {
    for (int64_t head = 0; head < query.size(1); ++head) {
      const at::Tensor queries = query[batch][head].to(wide);
      const at::Tensor upstream = output_gradient[batch][head].to(wide);
      const at::Tensor offset = Finite(forward.log_sum_exp[batch][head]).unsqueeze(1);
      const at::Tensor delta = (upstream * forward.output[batch][head]).sum(1, true);
      const at::Tensor keys = Table(key, tail_key, batch, head);
      const at::Tensor values = Table(value, tail_value, batch, head);
      at::Tensor key_sums = at::zeros_like(keys);
      at::Tensor value_sums = at::zeros_like(values);

      ForEachChunk(query, key.size(2), pattern, batch, head, [&](const Chunk& chunk) {
        const at::Tensor q = chunk.Queries(queries);
        const at::Tensor k = chunk.Gather(keys);
        const at::Tensor d_output = chunk.Queries(upstream);
        const at::Tensor weights =
            at::baddbmm(chunk.bias, q, k.mT(), 1, scale).sub_(chunk.Queries(offset)).exp_();
        const at::Tensor d_logits =
            at::bmm(d_output, chunk.Gather(values).mT()).sub_(chunk.Queries(delta)).mul_(weights);
        chunk.Store(result.query[batch][head], at::bmm(d_logits, k).mul_(scale));
        key_sums.index_add_(0, chunk.rows, at::bmm(d_logits.mT(), q).flatten(0, 1));
        value_sums.index_add_(0, chunk.rows, at::bmm(weights.mT(), d_output).flatten(0, 1));
      });
      StoreGradient(key_sums.mul_(scale), pattern, batch, head, result.key, result.tail_key);
      StoreGradient(value_sums, pattern, batch, head, result.value, result.tail_value);
    }
  }
  return result;
}

}  // namespace dsv::kernels::twins
