// The backward pass of an MLP's GELU (in its tanh form), fused into one pass with the other work
// that the MLP does on its hidden activations between matrix products.

#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/fp8.h"

namespace dsv::kernels {

// Where GeluBackward leaves its two results, gelu(hidden) and the gradient of `hidden`.
enum class GeluResults {
  kInPlace,                // They overwrite `hidden` and `gradient`.
  kInPlaceAndFp8Gradient,  // The gradient is returned in FP8 as well.
  kOnlyFp8,                // Both are returned in FP8, and the inputs stay as they are.
};

struct GeluGradient {
  at::Tensor column_sums;  // The sums of the gradient's columns, fp32 or fp64 [width].
  Fp8Rows fp8;             // The gradient, if it was asked for.
  Fp8Rows activated;       // gelu(hidden), if it was asked for.
};

// Both tensors are contiguous [rows, width]. `gradient` is the gradient of gelu(hidden).
GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient,
                          GeluResults results = GeluResults::kInPlace);

}  // namespace dsv::kernels
