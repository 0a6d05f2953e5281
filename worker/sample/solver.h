// Follows a flow from noise to a clean video, in steps of falling noise level.

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

namespace dsv::trainer {

class Solver {
 public:
  virtual ~Solver() = default;

  // Returns the noise level to pass to the model at `step`, which counts from 0.
  virtual double Sigma(int step) const = 0;
  // Returns the next `x`, given the flow that the model predicted. Call it for each step in turn.
  virtual at::Tensor Step(int step, const at::Tensor& x, const at::Tensor& flow) = 0;
};

// `name` is "euler" or "unipc". The noise levels match diffusers' scheduler of the same name.
std::unique_ptr<Solver> MakeSolver(const std::string& name, int steps, double shift);

}  // namespace dsv::trainer
