// Matrix products in 8 bits: e4m3, with a scale for each row of both operands.
//
// A row's scale follows from that row alone, so results do not depend on how tokens are shared out
// among ranks. These functions are not differentiable.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::kernels {

// The tensor cores need both dimensions of a weight to be multiples of this.
inline constexpr int64_t kFp8Unit = 16;

// A product with fewer rows than this multiplies the same FP8 values in bf16. cuBLAS has no FP8
// kernel for some products of few rows and a large depth, and FP8 would not make them faster.
inline constexpr int64_t kFewestFp8Rows = 1024;

struct Fp8Rows {
  at::Tensor values;  // [rows, width]
  at::Tensor scales;  // fp32 [rows, 1]
};

// A GPU needs compute capability 8.9 or later. CPUs emulate FP8's rounding.
bool HasFp8(at::Device device);

// `rows` is [rows, width].
Fp8Rows QuantizeRows(const at::Tensor& rows);
// Quantizes gelu(rows), with the tanh form of GELU, in one pass.
Fp8Rows QuantizeGelu(const at::Tensor& rows);

// Returns left * right^T + bias, in bf16. The bias may be undefined.
at::Tensor Fp8Product(const Fp8Rows& left, const Fp8Rows& right, const at::Tensor& bias = {});

// These return left^T * right in fp32. A weight's gradient is such a product, a sum over tokens.
// Both operands are [tokens, a multiple of kFp8Unit], and one of them is in FP8 already.
//
// A product cannot apply scales that vary along its sum. So the FP8 operand keeps its values, and
// its scales are multiplied into the other operand, which is then rounded with a scale for each
// column. That scale is a power of two, so apart from underflow it does not affect the rounding,
// and results again do not depend on which tokens a rank holds.
at::Tensor Fp8WeightGradient(const Fp8Rows& left, const at::Tensor& right);
at::Tensor Fp8WeightGradient(const at::Tensor& left, const Fp8Rows& right);

}  // namespace dsv::kernels
