// AdamW over a rank's part of the weights, with clipping, a schedule and a moving average.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv::trainer {

// The rate of `step`, from 1, in a job whose model is resolved.
double LearningRate(const v1::JobSpec& job, const v1::RateRamp& ramp, int64_t step);

// Other `steps` give another schedule, so a job that goes on from `earlier` is eased into its own.
v1::RateRamp RampFrom(const v1::CheckpointState& earlier, const v1::JobSpec& job);

// Nothing here waits for the device.
class Optimizer {
 public:
  // The names under which a checkpoint holds the state.
  static constexpr char kWeight[] = "weight";
  static constexpr char kAverage[] = "ema";

  // It changes `weights` in place. The average starts from their present values.
  Optimizer(const v1::JobSpec& job, std::vector<at::Tensor> weights);

  // Makes update number `update`, from 1, unless `skip` is set. `norm` is the gradient's norm over
  // all ranks; it and `skip` are scalars on the device.
  void Update(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
              const at::Tensor& skip, double learning_rate, int64_t update);
  // Follows an update that was not skipped. The average remembers little while `update` is small.
  void UpdateAverage(int64_t update);

  // Each is shaped like the weights.
  std::map<std::string, std::vector<at::Tensor>> State() const;

 private:
  v1::OptimizerSpec spec_;
  double average_decay_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> first_moments_;
  std::vector<at::Tensor> second_moments_;
  std::vector<at::Tensor> averages_;
};

// The sum of the squares of all elements, as an fp64 scalar.
at::Tensor SquaredNorm(const std::vector<at::Tensor>& tensors);

}  // namespace dsv::trainer
