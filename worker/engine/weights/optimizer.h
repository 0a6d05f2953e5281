// AdamW on one training process's shard of the weights, with gradient clipping, a learning-rate
// schedule and an exponential moving average (EMA) of the weights.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv::trainer {

// Returns the learning rate at `step` (counted from 1). The schedule is a linear warm-up, then a
// cosine decay. `ramp` comes from RampFrom, or is empty if the job was never resumed. The default
// learning rate depends on the model's size, so the sizes in `job.model` must be filled in.
double LearningRate(const v1::JobSpec& job, const v1::RateRamp& ramp, int64_t step);

// The learning-rate schedule depends on the job's total `steps`, so resuming with a different total
// would make the rate jump. RampFrom returns a ramp, which makes LearningRate move gradually from
// the rate at the checkpoint `earlier` to the schedule of `job`.
v1::RateRamp RampFrom(const v1::CheckpointState& earlier, const v1::JobSpec& job);

// Optimizer's methods queue work on the GPU and return without waiting for the GPU.
class Optimizer {
 public:
  // The names under which a checkpoint stores the weights and their EMA.
  static constexpr char kWeight[] = "weight";
  static constexpr char kAverage[] = "ema";

  // The optimiser updates `weights` in place. The EMA starts as a copy of `weights`.
  Optimizer(const v1::JobSpec& job, std::vector<at::Tensor> weights);

  // Applies AdamW update number `update` (counted from 1), unless `skip` is true. `norm` is the L2
  // norm of the whole model's gradient. `norm` and `skip` are scalar tensors on the device.
  void Update(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
              const at::Tensor& skip, double learning_rate, int64_t update);
  // Updates the EMA. Call this after each update that was not skipped, with that update's number.
  // Early updates use a lower EMA decay, so that the initial weights fade quickly from the average.
  void UpdateAverage(int64_t update);

  // Returns the weights, AdamW's two moments and the EMA, keyed by their names in a checkpoint.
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
