// AdamW on one rank's shard of the weights, with gradient clipping, a learning-rate schedule and an
// exponential moving average (EMA).

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "dsv/v1/checkpoint.pb.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv::trainer {

// Returns the learning rate of `step`, counted from 1: a linear warm-up, then a cosine decay.
// `ramp` comes from RampFrom, or is empty if the job was never resumed. The default rate depends on
// the model's size, so the sizes in `job.model` must be filled in.
double LearningRate(const v1::JobSpec& job, const v1::RateRamp& ramp, int64_t step);

// The schedule depends on the job's total `steps`, so resuming with another total would make the
// learning rate jump. This returns a ramp that moves the rate gradually from its value at the
// checkpoint `earlier` to the new schedule.
v1::RateRamp RampFrom(const v1::CheckpointState& earlier, const v1::JobSpec& job);

// The methods only queue work on the GPU, and never make the CPU wait for that work.
class Optimizer {
 public:
  // The names of the weights and of their EMA in a checkpoint.
  static constexpr char kWeight[] = "weight";
  static constexpr char kAverage[] = "ema";

  // The optimiser updates `weights` in place. The EMA starts from their current values.
  Optimizer(const v1::JobSpec& job, std::vector<at::Tensor> weights);

  // Applies one AdamW update, unless `skip` is true. `update` counts the updates from 1, and `norm`
  // is the gradient's norm over all ranks. `norm` and `skip` are scalar tensors on the device.
  void Update(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
              const at::Tensor& skip, double learning_rate, int64_t update);
  // Updates the EMA. Call it after each update that was not skipped. The decay is lower while
  // `update` is small.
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
