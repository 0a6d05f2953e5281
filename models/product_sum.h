// A matrix product that adds another matrix as it writes its result, which spares three passes over
// that. cuBLASLt can, but ATen does not offer it with a bias or in FP8.

#pragma once

#include <ATen/core/Tensor.h>

namespace dsv::model {

// [rows, depth]. In FP8 it has `scales`, fp32 [rows, 1]; in bf16 it has none.
struct Factor {
  at::Tensor values;
  at::Tensor scales;
};

// Only on Hopper, which alone has run it, and for sizes that its tensor cores take.
bool HasProductSum(const at::Tensor& addend, int64_t depth);

// result = addend + scale left right' + bias. `result` is dense, and may be `addend`. `bias` may be
// undefined.
void ProductSum(const at::Tensor& result, const at::Tensor& addend, const Factor& left,
                const Factor& right, const at::Tensor& bias = {}, float scale = 1);

}  // namespace dsv::model
