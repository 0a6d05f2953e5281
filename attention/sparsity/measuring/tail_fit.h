// TailFit chooses the tail's gains, which kernels/sparse_attention.h defines. The best gains differ
// between heads and between bands of noise levels, but little from clip to clip.
//
// Each profile compares sparse with exact attention on a sample of queries, and gives a linear
// least-squares problem for the gains around their current values. The gains solve the sum of the
// recent problems, which makes each profile one step of the Gauss-Newton method.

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

  // Returns [batch, segments, heads, 3] on the device, or an undefined tensor if there is no tail.
  // `noise_levels` is [batch, segments], or is empty. The gains are zero until the first profile.
  at::Tensor Gains(const HeadSet& heads, int64_t batch, int64_t segments,
                   std::span<const double> noise_levels) const;

  // Adds the result of SampledOutput::NormalEquations for consecutive heads, with the weight
  // `pairs`. `noise_levels` has one level for each clip, or is empty.
  void Add(const HeadSet& heads, int64_t pairs, std::span<const double> noise_levels,
           const at::Tensor& equations);
  // The caller sums this over the ranks before Finish.
  const at::Tensor& sums() const { return sums_; }
  // Ends a step that profiled, and waits for the device.
  void Finish();

  void Forget();
  // Returns the tensors that a checkpoint must hold. They are not copies, so a caller restores a
  // state by writing to them and then calling Refresh.
  NamedTensors State() const { return {{"tail_gains", gains_}, {"tail_equations", smoothed_}}; }
  void Refresh();

 private:
  bool has_tail_;
  at::TensorOptions kernel_options_;
  // These are fp64 [bands, blocks, heads, 3, 4], with a last band for clips of unknown noise.
  // `sums_` is the current step's, on the device.
  at::Tensor sums_;
  at::Tensor smoothed_;
  at::Tensor gains_;  // fp64 [bands, blocks, heads, 3] on the CPU.
  at::Tensor on_device_;
};

}  // namespace dsv::sparsity
