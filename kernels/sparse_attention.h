// Attention over each query group's selected keys, and over a tail that stands for the rest.
//
// The tail has one pseudo-key for each run of 64 keys: the run's mean K and mean V, with the
// logarithm of the number of the run's keys that were not selected added to its logit.
//
// Three gains for each head make up for what those means miss. A key's or a value's residual is its
// difference from its run's mean.
// - The lift is added to the tail's logits, since keys that scatter weigh more than their mean.
// - The power, times the logarithm of the share of a run that is left, is added too, since the
//   selection has taken the run's best keys.
// - The slope's gain scales a first-order term, since the keys of a run that are aligned with a
//   query get more of its attention. The term is query * slope, and is added to each of the tail's
//   values. Over the keys of SlopeSample, slope = gain * scale * mean(k_residual^T v_residual).
//
// Tensors are [batch, heads, tokens, dim] with any strides, and outputs follow their inputs'.
// Nothing here waits for the device. Bad arguments throw c10::Error.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kernels/segments.h"

namespace dsv::kernels {

struct SparsePattern {
  at::Tensor selection;  // See selection.h.
  // For each head, the most keys that any of its groups selects.
  std::vector<int64_t> key_counts;
  int64_t group_size = 256;
  bool tail = true;
  // The tail's RunMeans, for a caller that holds only the selected rows of K and V and those of
  // SlopeSample; the other rows are then never read. Left undefined, they are computed from K and
  // V.
  at::Tensor tail_key;
  at::Tensor tail_value;
  std::optional<double> scale;  // Absent: 1 / sqrt(dim).
  // bool [batch, global keys]: the last keys are global. They are outside the selection, the key
  // counts and the tail, and every query attends to those that are true here.
  at::Tensor global_mask;
  // From grouping.h; undefined leaves rows in their own order. Groups are runs of `query_order`,
  // which may name only some of the queries: the others' output and gradient are zero. The tail's
  // runs are those of `key_order`, and the selection's bits still follow the keys' own order.
  at::Tensor query_order;
  at::Tensor key_order;
  at::Tensor key_places;
  // A group attends to nothing of a key that it may not see, whatever the selection says, and its
  // tail has only the visible runs.
  Segments segments;
  // For grouped-query attention, this is the head of K and V that each head of Q reads. Everything
  // else in the pattern, the tail included, is by the heads of Q. Empty means that the heads match.
  std::vector<int64_t> key_heads;
  // [batch, query segments, heads, 3], fp32 or fp64: the lift, the power and the slope's gain.
  // Undefined means zeros.
  at::Tensor tail_gains;

  int64_t Places(const at::Tensor& query) const {
    return (query_order.defined() ? query_order : query).size(2);
  }
  int64_t global_keys() const { return global_mask.defined() ? global_mask.size(1) : 0; }
  int64_t KeyHead(int64_t head) const { return key_heads.empty() ? head : key_heads[head]; }
  double ScaleFor(const at::Tensor& query) const;
};

struct AttentionOutput {
  at::Tensor output;  // Zero for a query with nothing to attend to.
  // [batch, heads, queries], fp32 or fp64; natural logarithm. It carries no gradient. If the tail
  // has gains, a leading dimension of 2 holds it over all keys and then over the tail alone.
  at::Tensor log_sum_exp;
};

struct AttentionGradients {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // Defined only if the pattern brought its own tail; otherwise they are part of key and value.
  at::Tensor tail_key;
  at::Tensor tail_value;
};

// Differentiable with respect to query, key, value and the pattern's tail.
AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern);

// Its backward pass, for callers that keep `forward` and recompute the inputs.
AttentionGradients SparseAttentionBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const SparsePattern& pattern,
                                           const AttentionOutput& forward);

// Returns the keys from which the slope of a query segment is estimated. `segments` is not empty.
std::vector<int64_t> SlopeSample(const Segments& segments, const QuerySegment& segment);

// The implementation that these arguments get, for logs: "hopper", "tensor-core" or "aten".
std::string_view SparseAttentionPath(const at::Tensor& query, int64_t group_size);

}  // namespace dsv::kernels
