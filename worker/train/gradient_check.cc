#include "worker/train/gradient_check.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "attention/sparsity/controller.h"
#include "attention/sparsity/measuring/gradient_sketch.h"

namespace dsv::trainer {

bool GradientCheck::IsDue(const Expert& expert, const sparsity::TokenGrid& grid, double sigma) {
  if (!expert.attention.CheckIsDue()) return false;
  const sparsity::Controller& controller = *expert.attention.controller();
  for (int64_t block = 0; block < controller.options().blocks; ++block) {
    const std::vector<int64_t> counts =
        controller.TrialKeyCounts(block, grid.tokens(), sparsity::NoiseBand(sigma));
    if (std::ranges::count(counts, sparsity::kDenseHead) < std::ssize(counts)) return true;
  }
  return false;
}

GradientCheck::GradientCheck(Expert& expert, const FlowMatching& objective, const Batch& batch,
                             const planner::MemoryPlan& plan, bool is_whole_step, at::Device device)
    : expert_(expert), stopwatch_(device) {
  const auto run = [&](const attention::CallOptions& call) {
    return stopwatch_.Time([&] {
      const Pass pass = objective.MakePass(batch, expert.runner);
      expert.weights.BeginStep(/*passes=*/1);
      const at::Tensor prediction = expert.runner.Forward(pass.inputs, pass.placement, plan, call);
      expert.runner.Backward(pass.SummedError(prediction));
      return Result{prediction.detach(), sparsity::SketchGradient(expert.weights.TakeGradients())};
    });
  };
  const sparsity::Controller& controller = *expert.attention.controller();
  const bool step_is_exact = is_whole_step && !controller.sparse();
  const bool step_is_trial =
      is_whole_step && controller.sparse() && !controller.checks().MeasuresRounding();
  if (!step_is_exact) exact_ = run({.observed = false, .dense = true});
  if (!step_is_trial) trial_ = run({.observed = false, .trial = true});
}

at::Tensor GradientCheck::Sums() const {
  const at::Tensor exact = exact_.prediction.to(exact_.sketch.dtype());
  const auto dot = [](const at::Tensor& first, const at::Tensor& second) {
    return (first * second).sum();
  };
  const at::Tensor difference = trial_.prediction - exact;
  return at::stack({dot(exact_.sketch, trial_.sketch), dot(exact_.sketch, exact_.sketch),
                    dot(trial_.sketch, trial_.sketch), dot(difference, difference),
                    dot(exact, exact)});
}

void GradientCheck::Finish(const at::Tensor& prediction, const std::vector<at::Tensor>& gradients,
                           const Mesh& mesh, v1::StepMetrics& metrics) {
  const at::Tensor own = stopwatch_.Time([&] {
    for (Result* result : {&exact_, &trial_}) {
      if (!result->sketch.defined()) *result = {prediction, sparsity::SketchGradient(gradients)};
    }
    return Sums();
  });
  // Ranks that hold copies of the same shard are each counted. That multiplies a ratio's numerator
  // and denominator by the same factor, so the results are unchanged.
  const at::Tensor sums = own.cpu().to(at::kDouble);
  mesh.job.AllReduce(sums).Wait();
  const double* sum = sums.const_data_ptr<double>();

  const double cosine = sum[0] / std::sqrt(sum[1] * sum[2]);
  if (!std::isfinite(cosine) || !std::isfinite(sum[3])) return;
  v1::GradientCheck& check = *metrics.mutable_gradient_check();
  check.set_cosine(std::clamp(cosine, -1.0, 1.0));
  check.set_prediction_distance(sum[4] > 0 ? std::sqrt(sum[3] / sum[4]) : 0);
  check.set_seconds(stopwatch_.Seconds());
  if (const auto target = expert_.attention.AddCheck(check.cosine())) {
    check.set_target_cosine(*target);
  }
}

}  // namespace dsv::trainer
