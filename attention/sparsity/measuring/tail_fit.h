// TailFit chooses each head's gains for the tail, which kernels/sparse_attention.h defines. The
// best gains differ from head to head, but little from clip to clip.
//
// Each profile compares sparse with exact attention on a sample of queries, and gives a linear
// least-squares problem for the gains around their current values. The gains solve the sum of the
// recent problems, which makes each profile one step of the Gauss-Newton method.

#pragma once

#include <ATen/core/Tensor.h>

#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

class TailFit {
 public:
  explicit TailFit(const Options& options);

  // Returns [heads, 3] on the device, or an undefined tensor if there is no tail. The gains are
  // zero until the first profile.
  at::Tensor Gains(const HeadSet& heads) const;

  // Adds the result of SampledOutput::NormalEquations for consecutive heads, with the weight
  // `pairs`.
  void Add(const HeadSet& heads, int64_t pairs, const at::Tensor& equations);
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
  // These are fp64 [blocks, heads, 3, 4]. `sums_` is the current step's, on the device.
  at::Tensor sums_;
  at::Tensor smoothed_;
  at::Tensor gains_;  // fp64 [blocks, heads, 3] on the CPU.
  at::Tensor on_device_;
};

}  // namespace dsv::sparsity
