// These functions run dense attention with the kernel that scaled_dot_product_attention would pick,
// except that they use FlashAttention when there are few queries and many keys. The forward and
// backward passes are separate calls, outside autograd. Under activation checkpointing, a caller
// can therefore keep the output and avoid running the forward pass again.
//
// Tensors are [batch, heads, tokens, dim], with the last dimension contiguous.

#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/sparse_attention.h"

namespace dsv::sparsity {

// DenseState holds what the backward pass needs besides the inputs and the output.
struct DenseState {
  // If some keys are padding, the caller sets this field to the result of KeyBias.
  at::Tensor key_bias;

  // DenseAttention fills in the remaining fields. If the backend cannot take a mask, `key_bias` is
  // moved to `bias_of_last_keys`.
  at::Tensor bias_of_last_keys;
  at::SDPBackend backend = at::SDPBackend::math;
  std::vector<int64_t> output_strides;
  // The log of each query's softmax denominator, in a shape that depends on the backend.
  at::Tensor log_sum_exp;
  // There is no dropout, but the GPU backends' backward passes require a seed and an offset.
  at::Tensor random_seed;
  at::Tensor random_offset;
};

// Returns an additive attention mask, [batch, 1, 1, n], for the last n keys. `mask` is bool
// [batch, n], and is false for the keys that are padding.
at::Tensor KeyBias(const at::Tensor& mask, const at::Tensor& key);

at::Tensor DenseAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          DenseState& state);

kernels::AttentionGradients DenseAttentionBackward(const at::Tensor& output_gradient,
                                                   const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value,
                                                   const at::Tensor& output,
                                                   const DenseState& state);

// Returns the name of the kernel that dense attention would use for `query`, for logs: "cudnn",
// "flash", "efficient" or "math".
std::string_view DenseAttentionPath(const at::Tensor& query);

}  // namespace dsv::sparsity
