// SampledOutput computes what sparse attention would give a sample of queries at any number of
// selected keys, and compares that with exact attention's output. sampled_attention.h describes the
// sample, and kernels/sparse_attention.h the tail and its gains.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/measuring/sampled_attention.h"

namespace dsv::sparsity {

class SampledOutput {
 public:
  // `ranking` is SampledAttention::Ranking under `scoring`. `tail_gains` is [batch, 1, heads, 3],
  // or undefined if there is no tail.
  SampledOutput(const SampledAttention& exact, const Scoring& scoring, const at::Tensor& ranking,
                const at::Tensor& values, const at::Tensor& tail_gains);

  // Returns [batch, heads, 1 + key_counts], averaged over the queries: first the exact output's
  // squared norm, and then the squared norm of the error at each number of selected keys.
  at::Tensor SquaredErrors(const std::vector<int64_t>& key_counts) const;

  // Returns [batch, heads, 3, 4]: the matrix and the right-hand side of the equations for the gains
  // that leave the least error, if the output is taken to be linear in them. `key_counts` is
  // [batch, heads]. There must be a tail. They are divided by the exact output's squared norm, so
  // that every clip counts alike.
  at::Tensor NormalEquations(const std::vector<int64_t>& key_counts) const;

 private:
  // Each of these is [batch, heads, queries, ...].
  struct Parts {
    at::Tensor output;
    at::Tensor tail_shares;  // The share of a query's attention that each run has.
    at::Tensor log_left;     // The logarithm of the share of each run's keys that is not selected.
  };
  // `key_count` is a scalar, or [batch, heads, 1, 1].
  Parts Attend(const at::Tensor& key_count) const;

  at::Tensor values_;
  at::Tensor weights_;  // Exact attention's, as [batch, heads, groups, queries of a group, keys].
  at::Tensor exact_;
  at::Tensor ranks_;  // Each key's position in its group's ranking.

  // The remaining tensors are defined only if there is a tail.
  at::Tensor gains_;      // [batch, heads, 1, 3]
  at::Tensor run_ranks_;  // `ranks_` by run, with -1 past the end of a short run.
  at::Tensor run_lengths_;
  at::Tensor run_logits_;  // These have the lift, and are relative to exact attention's total.
  at::Tensor run_values_;
  at::Tensor first_order_;  // The queries times the slope, before its gain.
};

}  // namespace dsv::sparsity
