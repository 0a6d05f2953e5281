// A sketch is a small random projection of a gradient. The cosine between two gradients can be
// estimated from their sketches, so a caller need not keep both gradients in memory.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::sparsity {

inline constexpr int64_t kSketchElements = 1 << 22;

// Returns a count sketch of the concatenated tensors: an fp32 or fp64 vector of at most
// kSketchElements elements, on the first tensor's device. The sketch is linear in the gradient. For
// two gradients of the same shapes, the sketches' dot product equals the gradients' dot product:
// exactly if the gradients fit in a sketch, and otherwise to within about 0.1% of the product of
// the gradients' norms. The call is asynchronous.
at::Tensor SketchGradient(at::TensorList tensors);

}  // namespace dsv::sparsity
