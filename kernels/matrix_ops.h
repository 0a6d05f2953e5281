// What a linear layer does to its weights and gradients between its matrix products, each in one
// pass. Nothing here carries a gradient. Gates and sums are fp32, or fp64 for fp64 matrices.

#pragma once

#include <ATen/core/Tensor.h>

namespace dsv::kernels {

// [batch, rows, width] to [batch, width].
at::Tensor ColumnSums(const at::Tensor& matrices);

// A dense copy of matrix'.
at::Tensor Transposed(const at::Tensor& matrix);

// Each row of `weight` times its element of `gate`, in the weight's type.
at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate);
// From the gradient of that result, adds the weight's to `weight_gradient`, and returns the gate's.
at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient);

// sum = keep * sum + left * right, with no rounding to the factors' type on the way.
void MultiplyInto(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, double keep);

// What an adapter's gradients need of a matrix, [rows, width]. `factor` is [rank, width], and
// `weights` [rows, rank].
struct LowRankResult {
  at::Tensor projected;  // matrix factor', in the matrix's type
  at::Tensor weighed;    // weights' matrix, a sum
};
LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights);

}  // namespace dsv::kernels
