// Sensitivity estimates how much a model's gradient suffers from a given relative error in
// attention's output. The harm is measured by the cosine between the sparse and dense gradients.
//
// Some models are ten times as sensitive as others. Measuring the cosine costs a dense pass, so a
// run makes only a few measurements. A Kalman filter combines them by fitting
//
//   log(1 - cosine) = level + exponent * log(error / 0.05) + size's offset + band's offset + noise
//
// There is one offset for each size class of clips, and one for each band (range) of diffusion
// noise levels; see clip_kind.h. All clips share the level and the exponent, so a measurement on
// one kind of clip also says something about the other kinds.

#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "attention/sparsity/budgeting/clip_kind.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

// The number of clips of each kind, by ClipKind::index.
using KindCounts = std::array<double, ClipKind::kCount>;

class Sensitivity {
 public:
  Sensitivity();

  // Makes the earlier measurements count for less, because the model has trained for `steps` more
  // steps. `age_ratio` is the run's step count after those steps, divided by the count before.
  void Drift(int64_t steps, double age_ratio);
  // Records that `clips` gave the gradient cosine `cosine` at relative attention error `error`.
  void Add(const KindCounts& clips, double error, double cosine);

  // Returns the relative error at which a clip of this kind gives the gradient cosine `cosine`, if
  // that clip is `deviations` standard deviations more sensitive than the median clip. The standard
  // deviation includes both the differences between clips and the uncertainty of the fit.
  double ErrorFor(ClipKind kind, double cosine, double deviations) const;

  // Returns the tensors that a checkpoint must hold. They are not copies.
  NamedTensors State() const;

 private:
  // These three tensors are fp64, on the CPU.
  at::Tensor mean_;        // The level, the exponent, the sizes' offsets and the bands' offsets.
  at::Tensor covariance_;  // The covariance matrix of the estimates in `mean_`.
  at::Tensor scatter_;     // The variance of log(1 - cosine) between clips.
};

}  // namespace dsv::sparsity
