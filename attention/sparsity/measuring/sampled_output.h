// SampledOutput computes sparse attention's output for sampled queries (see sampled_attention.h),
// at any number of selected keys, and compares that output with exact attention's.
//
// The tail approximates the keys that were not selected by the mean of each run of 64 keys. Three
// gains (lift, power and slope gain) correct that approximation; see kernels/sparse_attention.h.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/measuring/sampled_attention.h"

namespace dsv::sparsity {

class SampledOutput {
 public:
  // `ranking` is the result of `exact.Ranking` for `scoring`. `tail_gains` is [batch, 1, heads, 3],
  // or undefined if the tail is turned off.
  SampledOutput(const SampledAttention& exact, const Scoring& scoring, const at::Tensor& ranking,
                const at::Tensor& values, const at::Tensor& tail_gains);

  // Returns [batch, heads, 1 + key_counts.size()], averaged over the queries: the exact output's
  // squared norm, followed by the error's squared norm for each number of keys in `key_counts`.
  at::Tensor SquaredErrors(const std::vector<int64_t>& key_counts) const;

  // Returns [batch, heads, 3, 4]: the least-squares equations [A | b] for the gains that minimise
  // the output's error, with the output linearised around the current gains. The equations are
  // divided by the exact output's squared norm, so that every clip has equal weight. `key_counts`
  // is [batch, heads], and the tail must be turned on.
  at::Tensor NormalEquations(const std::vector<int64_t>& key_counts) const;

 private:
  // Each tensor in Parts is [batch, heads, queries, ...].
  struct Parts {
    at::Tensor output;
    at::Tensor tail_shares;  // The softmax weight of each run's mean.
    at::Tensor log_left;     // The log of the fraction of each run's keys that is not selected.
  };
  // Runs sparse attention with `key_count` selected keys: a scalar, or [batch, heads, 1, 1].
  Parts Attend(const at::Tensor& key_count) const;

  at::Tensor values_;
  // Exact softmax weights, as [batch, heads, groups, queries of a group, keys].
  at::Tensor weights_;
  at::Tensor exact_;
  at::Tensor ranks_;  // Each key's position in the order in which a query group selects keys.

  // The tensors below are defined only if the tail is turned on.
  at::Tensor gains_;      // [batch, heads, 1, 3]
  at::Tensor run_ranks_;  // `ranks_` as [..., runs, 64], with a short run padded with -1.
  at::Tensor run_lengths_;
  at::Tensor run_logits_;  // Each run's logit, plus the lift, minus exact attention's log-sum-exp.
  at::Tensor run_values_;
  at::Tensor first_order_;  // The tail's linear correction, before the slope gain multiplies it.
};

}  // namespace dsv::sparsity
