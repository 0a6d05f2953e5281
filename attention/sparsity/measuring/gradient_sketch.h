// A small stand-in for a gradient, from which its cosine with another can be worked out.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::sparsity {

inline constexpr int64_t kSketchElements = 1 << 22;

// A count sketch of the tensors, laid end to end: a vector of at most kSketchElements, in fp32 or
// fp64. Sketches of equal shapes and seed have the dot product of their gradients. That is exact
// for gradients that fit, and otherwise right to about a thousandth of the norms' product. A sketch
// is linear in its gradient. The first tensor gives the device.
at::Tensor SketchGradient(at::TensorList tensors, uint64_t seed);

}  // namespace dsv::sparsity
