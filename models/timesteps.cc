#include "models/timesteps.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dsv {
namespace {

double NormalCdf(double z) { return std::erfc(-z / std::numbers::sqrt2) / 2; }

// The standard library has no inverse of erfc, so this bisects.
double NormalQuantile(double share) {
  double z = 0;
  for (int halvings = 0; halvings < 60; ++halvings) {
    z += std::ldexp(NormalCdf(z) < share ? 4 : -4, -halvings);
  }
  return z;
}

}  // namespace

double ShiftedSigma(double level, double shift) {
  return shift * level / (1 + (shift - 1) * level);
}

Timesteps::Timesteps(const v1::TrainingSpec& training)
    : logit_normal_(training.timestep_sampling() == "logit_normal"),
      mean_(training.logit_mean()),
      deviation_(training.has_logit_std() ? training.logit_std() : 1),
      shift_(training.has_timestep_shift() ? training.timestep_shift() : 1),
      min_(training.min_timestep()),
      max_(training.has_max_timestep() ? training.max_timestep() : 1) {}

double Timesteps::At(double quantile) const {
  double level = std::lerp(ShareBelow(min_), ShareBelow(max_), quantile);
  if (logit_normal_) level = 1 / (1 + std::exp(-mean_ - deviation_ * NormalQuantile(level)));
  return std::clamp(ShiftedSigma(level, shift_), min_, max_);
}

double Timesteps::QuantileOf(double sigma) const {
  return std::clamp((ShareBelow(sigma) - ShareBelow(min_)) / ShareInRange(), 0.0, 1.0);
}

double Timesteps::ShareBelow(double sigma) const {
  const double level = ShiftedSigma(sigma, 1 / shift_);
  if (sigma >= 1 || level >= 1) return 1;
  if (!logit_normal_ || level <= 0) return level;
  return NormalCdf((std::log(level / (1 - level)) - mean_) / deviation_);
}

}  // namespace dsv
