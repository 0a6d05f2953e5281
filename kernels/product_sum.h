// A matrix product that adds another matrix as it writes its result, which saves three passes over
// the result. cuBLASLt can do that, but ATen does not offer it with a bias or in FP8.

#pragma once

#include <ATen/core/Tensor.h>

namespace dsv::kernels {

// One operand, [rows, depth]. An FP8 operand has `scales`, fp32 [rows, 1]. A bf16 one has none.
struct Factor {
  at::Tensor values;
  at::Tensor scales;
};

// Returns whether ProductSum has a fused kernel for these sizes and this device. Without one,
// ProductSum falls back on ATen, and is slower than a separate product and sum.
bool CanFuseProductSum(const at::Tensor& addend, int64_t depth);

// result = addend + scale * left * right^T + bias. `result` is contiguous and may be `addend`.
// `bias` may be undefined.
void ProductSum(const at::Tensor& result, const at::Tensor& addend, const Factor& left,
                const Factor& right, const at::Tensor& bias = {}, float scale = 1);

}  // namespace dsv::kernels
