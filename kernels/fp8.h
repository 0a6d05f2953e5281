// Matrix products in 8 bits: e4m3, with a scale for each row of both operands.
//
// A row's scale follows from that row alone, so results do not depend on how tokens are shared out
// among ranks. Nothing here carries a gradient.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::kernels {

// The tensor cores need a weight's sides to be multiples of this.
inline constexpr int64_t kFp8Unit = 16;

// A product with fewer rows than this multiplies the same FP8 values in bf16. cuBLAS has no FP8
// kernel for some products of few rows and a large depth, and FP8 would not make them faster.
inline constexpr int64_t kFewestFp8Rows = 1024;

struct Fp8Rows {
  at::Tensor values;  // [rows, width]
  at::Tensor scales;  // fp32 [rows, 1]
};

// CPUs only imitate the rounding. GPUs need compute capability 8.9.
bool HasFp8(at::Device device);

// `rows` is [rows, width].
Fp8Rows QuantizeRows(const at::Tensor& rows);
// Quantizes gelu(rows), with the tanh form of GELU, in one pass.
Fp8Rows QuantizeGelu(const at::Tensor& rows);

// Returns left * right' + bias, in bf16. The bias may be undefined.
at::Tensor Fp8Product(const Fp8Rows& left, const Fp8Rows& right, const at::Tensor& bias = {});

}  // namespace dsv::kernels
