// The error that sparse attention leaves in each head's output, against density, for each kind of
// clip.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "attention/sparsity/budgeting/clip_kind.h"
#include "attention/sparsity/density.h"
#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

// A curve here holds one minus the head's squared error, as a share of the squared output of an
// average head of its block. So a head with a small output matters little, and the mean over a
// block's heads gives the block's relative error. Curves go block after block. A method returns
// none for clips that have not been profiled.
class ErrorProfile {
 public:
  explicit ErrorProfile(const Options& options);

  // The densities at which errors are measured.
  static std::vector<double> Densities();

  // Adds SampledAttention::SquaredErrors for consecutive heads. `noise_levels` has one level for
  // each clip, or is empty. It does not wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, std::span<const double> noise_levels,
           const at::Tensor& squared_errors);
  // The caller sums this over the ranks before Finish.
  const at::Tensor& sums() const { return sums_; }
  // Ends a step that profiled, and waits for the device. The past keeps a weight of `decay`.
  void Finish(double decay);

  // These are smoothed over recent profiles, and a band that was seldom seen leans on the others.
  // A size that was never profiled takes the curves of the next smaller one, which needs more keys.
  std::vector<KeptCurve> Curves(ClipKind kind) const;
  // The same over clips of all sizes and noise levels.
  std::vector<KeptCurve> PooledCurves() const;
  // These come from the last profile alone.
  std::vector<KeptCurve> LatestCurves(ClipKind kind) const;
  // As Curves, but each head's error is a share of its own output.
  std::vector<KeptCurve> OwnCurves(ClipKind kind) const;

  void Forget() { smoothed_.zero_(); }
  // The tensors that a checkpoint must hold; they are not copies.
  NamedTensors State() const;
  // A state of version 1 has one profile for all sizes. This files it under the size that it saw.
  void AssignToSize(int size);

 private:
  at::Tensor Smoothed(ClipKind kind) const;

  int64_t max_tokens_;
  // Each is fp64 [sizes, bands, blocks, heads, 1 + densities], weighted as the profiler's sums are.
  // The first two have a band for clips of unknown noise, which the last counts as band 0.
  at::Tensor sums_;  // This step's, on the device.
  at::Tensor latest_;
  at::Tensor smoothed_;
};

}  // namespace dsv::sparsity
