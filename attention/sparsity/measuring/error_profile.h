// ErrorProfile records the error of each head's sparse output at each density (the fraction of the
// keys that are attended to). A profile is one training step's measurement of that error, on
// sampled queries. Each kind of clip has separate results. A kind is a size class (the number of
// tokens, to within a factor of two) and a band (a range of diffusion noise levels).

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

// Each curve holds 1 - e / m at each density, where e is the head's squared error and m is the mean
// squared output of all heads in its transformer block. So a head with a small output matters
// little, and the mean of e / m over a block's heads is the block's squared relative error.
//
// The methods that return curves give one for each head, in the order [blocks, heads], or an empty
// list if no suitable clip has been profiled.
class ErrorProfile {
 public:
  explicit ErrorProfile(const Options& options);

  // Returns the densities at which errors are measured.
  static std::vector<double> Densities();

  // Adds the result of SampledOutput::SquaredErrors for consecutive heads, whose queries could see
  // `tokens` keys. Each clip is weighted by `pairs`, its number of unmasked query-key pairs.
  // `noise_levels` has one level for each clip, or is empty. Add does not wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, int64_t pairs,
           std::span<const double> noise_levels, const at::Tensor& squared_errors);
  // Returns this step's results from Add. The caller must all-reduce them before calling Finish.
  const at::Tensor& sums() const { return sums_; }
  // Merges this step's profile into the smoothed results, and waits for the device. For each size
  // class that the step measured, the weight of earlier profiles is multiplied by `decay`.
  void Finish(double decay);

  // Returns curves that are averaged over recent profiles. Data from bands other than `kind.band`
  // is included with a small weight, so that a rarely seen band still gets a curve. A size class
  // that was never profiled uses the nearest smaller profiled size. The substitute is safe, because
  // smaller clips need a higher density for the same error.
  std::vector<KeptCurve> Curves(ClipKind kind) const;
  // Returns smoothed curves over clips of all sizes and noise levels.
  std::vector<KeptCurve> PooledCurves() const;
  // Returns curves from the last profile alone.
  std::vector<KeptCurve> LatestCurves(ClipKind kind) const;
  // Like Curves, but with m replaced by the squared output of the curve's head alone.
  std::vector<KeptCurve> OwnCurves(ClipKind kind) const;

  void Forget() { smoothed_.zero_(); }
  // Returns the tensors that a checkpoint must hold. They are not copies.
  NamedTensors State() const;
  // Version 1 of the checkpoint state has one profile for all clip sizes, which loads as size class
  // 0. This method moves that profile to `size`, the size class of the clips that were measured.
  void AssignToSize(int size);

 private:
  at::Tensor Smoothed(ClipKind kind) const;

  int64_t max_tokens_;
  // The three tensors below are fp64 [size classes, bands, blocks, heads, columns]. The columns are
  // the squared output, then the squared error at each density, as `pairs`-weighted sums.
  //
  // `sums_` holds the current step, on the device, and has an extra first column with the total
  // weight. In `latest_` and `smoothed_`, each block is rescaled so that its heads' mean squared
  // output equals the total weight. `sums_` and `latest_` have an extra band for clips with no
  // noise level, and `smoothed_` counts those clips in band 0.
  at::Tensor sums_;
  at::Tensor latest_;
  at::Tensor smoothed_;
};

}  // namespace dsv::sparsity
