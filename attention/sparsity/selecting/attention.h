// These functions run attention, outside autograd, for a set of heads that are either all dense or
// all sparse.
//
// Tensors are [batch, heads, tokens, dim], with the last dimension contiguous.

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "attention/sparsity/dense_attention.h"
#include "kernels/sparse_attention.h"

namespace dsv::sparsity {

// This holds what the backward pass needs besides the inputs and the output.
struct AttentionState {
  // The caller sets this to the selected keys for sparse heads. Without it, the heads run dense.
  std::optional<kernels::SparsePattern> pattern;
  // Attend fills in `log_sum_exp` for sparse heads, and `dense` for dense ones.
  at::Tensor log_sum_exp;
  DenseState dense;
};

at::Tensor Attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  AttentionState& state);

kernels::AttentionGradients AttendBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const at::Tensor& output,
                                           const AttentionState& state);

}  // namespace dsv::sparsity
