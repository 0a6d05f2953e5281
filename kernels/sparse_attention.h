// Sparse attention: each group of queries attends to its selected keys, and to a tail that
// approximates all the other keys.
//
// The tail has one pseudo-key for each run of 64 keys, made of the run's mean K and mean V. Its
// logit is raised by log(n), where n is the number of the run's keys that were not selected.
//
// Three gains for each head correct those means.
// - The lift is added to the tail's logits, since scattered keys outweigh their mean.
// - The power, times log(n / the run's length), is added too, since the selection has already taken
//   the run's best keys.
// - The third gain scales a matrix, the slope, and query * slope is added to each of the tail's
//   values. This models that the keys aligned with a query get more of its attention. Over the keys
//   of SlopeSample, slope = gain * scale * mean(k_residual^T v_residual), where a residual is a row
//   minus its run's mean.
//
// Tensors are [batch, heads, tokens, dim] with any strides, and outputs are laid out like inputs.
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
  // The tail's means, as RunMeans gives them. If they are undefined, they are computed from K and
  // V. If they are given, only the selected rows of K and V and the rows of SlopeSample are read.
  at::Tensor tail_key;
  at::Tensor tail_value;
  std::optional<double> scale;  // The default is 1 / sqrt(dim).
  // bool [batch, global keys]: the last keys are global. They are outside the selection, the key
  // counts and the tail, and every query attends to those that are true here.
  at::Tensor global_mask;
  // Permutations from grouping.h; an undefined one leaves the rows in place. A group is a range of
  // `query_order`. Queries that the order omits get zero output and gradient. The tail's runs are
  // ranges of `key_order`, but the selection's bits stay in the keys' original order.
  at::Tensor query_order;
  at::Tensor key_order;
  at::Tensor key_places;
  // The attention mask. A group ignores masked keys even if they are selected, and its tail has
  // only the runs that it may see.
  Segments segments;
  // For grouped-query attention: the head of K and V that each head of Q reads. Everything else in
  // the pattern, the tail included, is indexed by the heads of Q. If empty, the heads match.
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
  // [batch, heads, queries], fp32 or fp64, as a natural logarithm with no gradient. If the tail has
  // gains, it has an extra leading dimension: index 0 covers all keys, and index 1 only the tail.
  at::Tensor log_sum_exp;
};

struct AttentionGradients {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // These are defined only if the pattern gave the tail's means. Otherwise the tail's gradients are
  // included in `key` and `value`.
  at::Tensor tail_key;
  at::Tensor tail_value;
};

// Differentiable with respect to query, key, value and the pattern's tail.
AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern);

// SparseAttention's backward pass, for callers that keep `forward` and recompute the inputs.
AttentionGradients SparseAttentionBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const SparsePattern& pattern,
                                           const AttentionOutput& forward);

// Returns the keys from which the slope of a query segment is estimated. `segments` is not empty.
std::vector<int64_t> SlopeSample(const Segments& segments, const QuerySegment& segment);

// Returns the name of the implementation for these arguments: "hopper", "tensor-core" or "aten".
std::string_view SparseAttentionPath(const at::Tensor& query, int64_t group_size);

}  // namespace dsv::kernels
