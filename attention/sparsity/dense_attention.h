// Dense attention through the kernel that ATen would pick, with the two passes apart, so that a
// caller who keeps the output does not pay for the forward pass again.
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

// What the backward pass needs besides the inputs and the output.
struct DenseState {
  // Set by the caller, if some keys are padding: KeyBias.
  at::Tensor key_bias;

  at::SDPBackend backend = at::SDPBackend::math;
  std::vector<int64_t> output_strides;
  at::Tensor log_sum_exp;  // In the backend's own shape.
  // Unused without dropout, but the GPU backends ask for them.
  at::Tensor random_seed;
  at::Tensor random_offset;
};

// What hides the last keys wherever `mask`, bool [batch, some keys], is false.
at::Tensor KeyBias(const at::Tensor& mask, const at::Tensor& key);

at::Tensor DenseAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          DenseState& state);

kernels::AttentionGradients DenseAttentionBackward(const at::Tensor& output_gradient,
                                                   const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value,
                                                   const at::Tensor& output,
                                                   const DenseState& state);

// For logs: "cudnn", "flash", "efficient" or "math".
std::string_view DenseAttentionPath(const at::Tensor& query);

}  // namespace dsv::sparsity
