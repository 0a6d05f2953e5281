// Sparse attention approximates the keys that were not selected by their means, called the tail.
// TailFit fits each head's three gains, which correct the tail (see kernels/sparse_attention.h).
// The best gains depend on the band (range) of diffusion noise levels, but little on the clip.
//
// A profile compares sparse with exact attention on sampled queries, and gives least-squares
// equations for the gains, linearised around their current values. TailFit solves the sum of the
// recent profiles' equations, so each profile makes one Gauss-Newton step.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

class TailFit {
 public:
  explicit TailFit(const Options& options);

  // Returns the gains as [batch, mask segments, heads, 3] on the device, or an undefined tensor if
  // the tail is off. `noise_levels` is [batch, segments], or empty. The gains start at zero.
  at::Tensor Gains(const HeadSet& heads, int64_t batch, int64_t segments,
                   std::span<const double> noise_levels) const;

  // Adds the result of SampledOutput::NormalEquations for consecutive heads, weighted by `pairs`, a
  // clip's number of query-key pairs. `noise_levels` has one level for each clip, or is empty.
  void Add(const HeadSet& heads, int64_t pairs, std::span<const double> noise_levels,
           const at::Tensor& equations);
  // Returns this step's results from Add. The caller must all-reduce them before calling Finish.
  const at::Tensor& sums() const { return sums_; }
  // Updates the gains from this step's equations, and waits for the device.
  void Finish();

  void Forget();
  // Returns the tensors that a checkpoint must hold. To restore a state, write into the returned
  // tensors, which are not copies, and then call Refresh.
  NamedTensors State() const { return {{"tail_gains", gains_}, {"tail_equations", smoothed_}}; }
  void Refresh();

 private:
  bool has_tail_;
  at::TensorOptions kernel_options_;
  // The equations, as fp64 [bands, blocks, heads, 3, 4]; the last band is for clips with no noise
  // level. `sums_` covers the current step, on the device, and `smoothed_` the recent profiles.
  at::Tensor sums_;
  at::Tensor smoothed_;
  at::Tensor gains_;  // fp64 [bands, blocks, heads, 3] on the CPU.
  at::Tensor on_device_;
};

}  // namespace dsv::sparsity
