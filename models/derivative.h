// Steps whose backward pass is written by hand.

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace dsv::model {

using Tensors = std::vector<at::Tensor>;
// From the outputs' gradients to the inputs'. Any may be undefined, for zero.
using Derivative = std::function<Tensors(const Tensors&)>;

// Tells autograd that `outputs`, computed behind its back, came from `inputs` and from parameters
// that may learn.
void Record(const Tensors& inputs, bool learns, const Tensors& outputs, Derivative derivative);

// A tensor that takes no memory, for a place in the graph whose values nobody reads.
at::Tensor Placeholder(at::IntArrayRef sizes, const at::TensorOptions& options);

}  // namespace dsv::model
