// Single-pass operations that a linear layer applies to its weights and gradients between matrix
// products. They are not differentiable. Gates and sums are fp32, or fp64 for fp64 matrices.

#pragma once

#include <ATen/core/Tensor.h>

namespace dsv::kernels {

// Sums [batch, rows, width] over the rows, giving [batch, width].
at::Tensor ColumnSums(const at::Tensor& matrices);

// Returns a contiguous copy of the matrix's transpose.
at::Tensor Transposed(const at::Tensor& matrix);

// Multiplies each row of `weight` by its element of `gate`. The result has the weight's type.
at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate);
// The backward pass of GatedWeight. It adds to `weight_gradient`, and returns the gate's gradient.
at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient);

// sum = keep * sum + left * right, with no rounding to the factors' type on the way.
void MultiplyInto(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, double keep);

// The two products of a matrix, [rows, width], that a LoRA's gradients need. `factor` is
// [rank, width], and `weights` is [rows, rank].
struct LowRankResult {
  at::Tensor projected;  // matrix * factor^T, in the matrix's type.
  at::Tensor weighed;    // weights^T * matrix, in fp32 or fp64.
};
LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights);

}  // namespace dsv::kernels
