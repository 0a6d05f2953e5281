// The error that sparse attention leaves in each head's output, against density and by noise level.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "attention/sparsity/budgeting/noise_bands.h"
#include "attention/sparsity/density.h"
#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

// A curve here keeps one minus the head's squared error, as a share of the squared output of an
// average head of its block. So a head with a small output matters little, and the mean over a
// block's heads gives the block's relative error. Curves go block after block; there are none until
// something is measured.
class ErrorProfile {
 public:
  explicit ErrorProfile(const Options& options);

  // Where errors are measured.
  static std::vector<double> Densities();

  // SampledAttention::SquaredErrors for consecutive heads. `noise_levels` is by clip, or empty. It
  // does not wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, std::span<const double> noise_levels,
           const at::Tensor& squared_errors);
  // Sum it over ranks before Finish.
  const at::Tensor& sums() const { return sums_; }
  // Ends a step that profiled, and waits for the device. `decay` of the past is kept.
  void Finish(double decay);

  // Smoothed over recent profiles. A band that was seen little leans on the others.
  std::vector<KeptCurve> Curves(int band) const;
  // From the last Finish alone, for one of the bands.
  std::vector<KeptCurve> LatestCurves(int band) const;
  // As Curves, with each head's error a share of its own output.
  std::vector<KeptCurve> OwnCurves(int band) const;

  void Forget() { smoothed_.zero_(); }
  // The tensors that a checkpoint must hold; they are not copies.
  NamedTensors State() const { return {{"errors", smoothed_}}; }

 private:
  at::Tensor Smoothed(int band) const;

  // Each is fp64 [bands, blocks, heads, 1 + densities], weighted as the profiler's sums are.
  at::Tensor sums_;  // This step's, on the device.
  at::Tensor latest_;
  at::Tensor smoothed_;
};

}  // namespace dsv::sparsity
