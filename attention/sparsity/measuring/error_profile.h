// ErrorProfile records the error that sparse attention leaves in each head's output at each density
// (the share of the keys that are attended to). A profile is one step's measurement of this on a
// sample of queries. Results are kept apart for each kind of clip, which is a size class (the
// number of tokens, to within a factor of two) and a band (a range of noise levels).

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

// Each curve holds one minus a head's squared error, where that error is divided by the mean
// squared output of the heads in its block. So a head with a small output matters little, and the
// mean over a block's heads gives the block's squared relative error.
//
// The methods that return curves give one for each head, block after block, or an empty list if no
// suitable clip has been profiled.
class ErrorProfile {
 public:
  explicit ErrorProfile(const Options& options);

  // Returns the densities at which errors are measured.
  static std::vector<double> Densities();

  // Adds the result of SampledOutput::SquaredErrors for consecutive heads, whose queries saw
  // `tokens` keys. Each clip is weighted by `pairs`, the number of pairs of a query and a visible
  // key that it stands for. `noise_levels` has one level for each clip, or is empty. It does not
  // wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, int64_t pairs,
           std::span<const double> noise_levels, const at::Tensor& squared_errors);
  // The caller sums this over the ranks before Finish.
  const at::Tensor& sums() const { return sums_; }
  // Ends a step that profiled, and waits for the device. For each size that the step saw, the
  // earlier profiles' weight is multiplied by `decay`.
  void Finish(double decay);

  // Returns curves that are smoothed over recent profiles. A little of every other band's data is
  // mixed in, which matters for a band that was seldom seen. A size that was never profiled takes
  // the curves of the nearest smaller one that was; that is safe, since smaller clips need a higher
  // density.
  std::vector<KeptCurve> Curves(ClipKind kind) const;
  // Returns smoothed curves over clips of all sizes and noise levels.
  std::vector<KeptCurve> PooledCurves() const;
  // Returns curves from the last profile alone.
  std::vector<KeptCurve> LatestCurves(ClipKind kind) const;
  // This is like Curves, but divides each head's error by that head's own output.
  std::vector<KeptCurve> OwnCurves(ClipKind kind) const;

  void Forget() { smoothed_.zero_(); }
  // Returns the tensors that a checkpoint must hold. They are not copies.
  NamedTensors State() const;
  // A stored state of version 1 has one profile for all sizes, which loads as size class 0. This
  // moves it to the class that it was measured on.
  void AssignToSize(int size);

 private:
  at::Tensor Smoothed(ClipKind kind) const;

  int64_t max_tokens_;
  // Each of these is fp64 [sizes, bands, blocks, heads, columns]. The columns are the squared
  // output and the squared error at each density, summed over clips with their visible pairs as
  // weights.
  //
  // `sums_` is the current step's, on the device, and has the sum of the weights in an extra first
  // column. In the other two, each block is rescaled so that its heads' mean squared output equals
  // that sum. `sums_` and `latest_` have an extra band for clips of unknown noise, which
  // `smoothed_` counts in band 0.
  at::Tensor sums_;
  at::Tensor latest_;
  at::Tensor smoothed_;
};

}  // namespace dsv::sparsity
