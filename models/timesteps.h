// The distribution of a job's timesteps. A timestep is the share of noise in the model's input,
// from 0 for a clean video to 1 for pure noise. The code also calls it sigma.

#pragma once

#include "dsv/v1/training_spec.pb.h"

namespace dsv {

// Moves `level`, in [0, 1], towards noise if `shift` is above 1.
double ShiftedSigma(double level, double shift);

// A timestep is a uniform or logit-normal value, shifted by ShiftedSigma and truncated to the job's
// range. Callers draw by quantile, so evenly spaced quantiles give a stratified sample.
class Timesteps {
 public:
  explicit Timesteps(const v1::TrainingSpec& training);

  // Returns the timestep that has the share `quantile` of all draws below it.
  double At(double quantile) const;
  // The inverse of At. It is 0 below the range, and 1 above it.
  double QuantileOf(double sigma) const;

  double min() const { return min_; }
  double max() const { return max_; }
  // The untruncated distribution's probability in the range. At and QuantileOf need it above 0.
  double ShareInRange() const { return ShareBelow(max_) - ShareBelow(min_); }

 private:
  double ShareBelow(double sigma) const;

  bool logit_normal_;
  double mean_, deviation_, shift_, min_, max_;
};

}  // namespace dsv
