// A gradient check compares a clip's gradient under sparse attention with its gradient under exact
// attention. Each gradient is kept as a sketch, a small random projection (see gradient_sketch.h).

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "attention/sparsity/device.h"
#include "dsv/v1/statistics.pb.h"
#include "worker/data/clip_loader.h"
#include "worker/engine/rank_model.h"
#include "worker/train/objective.h"

namespace dsv::trainer {

// Every rank of the job must make the same calls. A check does not affect the step's weight update.
class GradientCheck {
 public:
  // Returns whether a check is due, and at least one head would run sparse for a clip of this size
  // and noise level.
  static bool IsDue(const Expert& expert, const sparsity::TokenGrid& grid, double sigma);

  // Runs `batch` forward and backward with exact attention and with sparse attention. Every
  // data-parallel group must be given the same batch, so that the result does not depend on the
  // parallel layout. `is_whole_step` says that the training step uses only this batch. The step
  // then supplies one of the two gradients, so the constructor does not compute that gradient.
  GradientCheck(Expert& expert, const FlowMatching& objective, const Batch& batch,
                const planner::MemoryPlan& plan, bool is_whole_step, at::Device device);

  // Returns the attention options that the training step's forward pass must use.
  attention::CallOptions StepCall() const { return {.trial = !trial_.sketch.defined()}; }
  // Takes the training step's prediction and gradients, and computes the cosine. The cosine goes to
  // the attention module and into `metrics`, unless a gradient is zero or not finite.
  void Finish(const at::Tensor& prediction, const std::vector<at::Tensor>& gradients,
              const Mesh& mesh, v1::StepMetrics& metrics);

 private:
  // This rank's part of the results of one forward and backward pass.
  struct Result {
    at::Tensor prediction;
    at::Tensor sketch;
  };

  // Returns this rank's share of five sums, on the device: the dot product of the two gradients,
  // the squared norm of each, the squared distance between the predictions, and the exact
  // prediction's squared norm.
  at::Tensor Sums() const;

  Expert& expert_;
  Result exact_;
  Result trial_;
  sparsity::Stopwatch stopwatch_;
};

}  // namespace dsv::trainer
