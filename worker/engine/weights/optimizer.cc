#include "worker/engine/weights/optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <utility>

#include "common/job/job_spec.h"

namespace dsv::trainer {
namespace {

constexpr int64_t kShortestRamp = 20;

std::vector<at::Tensor> ZerosLike(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> zeros;
  zeros.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) zeros.push_back(at::zeros_like(tensor));
  return zeros;
}

}  // namespace

double LearningRate(const v1::JobSpec& job, const v1::RateRamp& ramp, int64_t step) {
  const v1::OptimizerSpec& spec = job.optimizer();
  const int64_t warmup =
      spec.has_warmup_steps() ? spec.warmup_steps() : std::min<int64_t>(job.steps() / 20, 1000);
  double rate = PeakLearningRate(job) * step / std::max<int64_t>(warmup, 1);
  if (step > warmup) {
    const double progress = static_cast<double>(step - warmup) / (job.steps() - warmup);
    rate = PeakLearningRate(job) *
           std::lerp(spec.final_rate_ratio(), 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
  if (ramp.step() == 0) return rate;
  const double ramped = static_cast<double>(step - ramp.step()) / std::max(warmup, kShortestRamp);
  return std::lerp(ramp.rate(), rate, std::min(1.0, ramped));
}

v1::RateRamp RampFrom(const v1::CheckpointState& earlier, const v1::JobSpec& job) {
  // If the user changed the peak learning rate when resuming, the new rate applies at once.
  if (PeakLearningRate(earlier.job()) != PeakLearningRate(job)) return {};
  v1::RateRamp ramp = earlier.rate_ramp();
  if (earlier.job().steps() != job.steps()) {
    ramp.set_rate(LearningRate(earlier.job(), earlier.rate_ramp(), earlier.step()));
    ramp.set_step(earlier.step());
  }
  return ramp;
}

Optimizer::Optimizer(const v1::JobSpec& job, std::vector<at::Tensor> weights)
    : spec_(job.optimizer()),
      average_decay_(job.training().ema_decay()),
      weights_(std::move(weights)),
      first_moments_(ZerosLike(weights_)),
      second_moments_(ZerosLike(weights_)) {
  if (average_decay_ == 0) return;
  for (const at::Tensor& weight : weights_) averages_.push_back(weight.clone());
}

void Optimizer::Update(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
                       const at::Tensor& skip, double learning_rate, int64_t update) {
  // The fused AdamW kernel has `grad_scale` and `found_inf` arguments, meant for loss scaling. We
  // use `grad_scale` to clip the gradients and `found_inf` to skip the update, saving two kernels.
  std::optional<at::Tensor> divisor;
  if (spec_.max_gradient_norm() > 0) {
    divisor = (norm / spec_.max_gradient_norm()).clamp_min(1).to(at::kFloat);
  }
  const std::vector<at::Tensor> counts(weights_.size(),
                                       at::full({}, update, norm.options().dtype(at::kFloat)));
  at::_fused_adamw_(weights_, gradients, first_moments_, second_moments_, {}, counts, learning_rate,
                    spec_.beta1(), spec_.beta2(), spec_.weight_decay(), spec_.epsilon(),
                    /*amsgrad=*/false, /*maximize=*/false, divisor, skip.to(at::kFloat));
}

void Optimizer::UpdateAverage(int64_t update) {
  if (averages_.empty()) return;
  const double decay = std::min(average_decay_, (1.0 + update) / (10.0 + update));
  at::_foreach_lerp_(averages_, weights_, at::Scalar(1 - decay));
}

std::map<std::string, std::vector<at::Tensor>> Optimizer::State() const {
  std::map<std::string, std::vector<at::Tensor>> state = {
      {kWeight, weights_}, {"moment1", first_moments_}, {"moment2", second_moments_}};
  if (!averages_.empty()) state[kAverage] = averages_;
  return state;
}

at::Tensor SquaredNorm(const std::vector<at::Tensor>& tensors) {
  // On the CPU, use fp64, because ATen's norm sums sequentially and loses precision in fp32.
  const auto dtype = tensors[0].is_cpu() ? std::optional(at::kDouble) : std::nullopt;
  return at::stack(at::_foreach_norm(tensors, 2, dtype)).to(at::kDouble).square().sum();
}

}  // namespace dsv::trainer
