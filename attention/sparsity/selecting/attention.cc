#include "attention/sparsity/selecting/attention.h"

namespace dsv::sparsity {

at::Tensor Attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  AttentionState& state) {
  if (!state.pattern) return DenseAttention(query, key, value, state.dense);
  const kernels::AttentionOutput forward =
      kernels::SparseAttention(query, key, value, *state.pattern);
  state.log_sum_exp = forward.log_sum_exp;
  return forward.output;
}

kernels::AttentionGradients AttendBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const at::Tensor& output,
                                           const AttentionState& state) {
  if (!state.pattern) {
    return DenseAttentionBackward(output_gradient, query, key, value, output, state.dense);
  }
  return kernels::SparseAttentionBackward(output_gradient, query, key, value, *state.pattern,
                                          {output, state.log_sum_exp});
}

}  // namespace dsv::sparsity
