// The profiler keeps each head's statistics, averaged over clips and ranks and smoothed over time.
//
// A profile is one training step's comparison of sparse with exact attention, on sampled queries. A
// profile gives a curve of each head's kept mass (the sum of the softmax weights of the selected
// keys) against its density (the fraction of the keys that are attended to). Keys are selected for
// groups of queries, usually by a predictor, which is a learnt low-rank projection.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/density.h"
#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

// One profile's results for some heads, each as [batch, heads, ...]. HeadProfile describes the
// fields. An undefined tensor counts as zero.
struct Measurement {
  at::Tensor sparsity;
  at::Tensor curve;
  at::Tensor halved_curve;
  at::Tensor full_rank_curve;
  at::Tensor predictor_loss;
  at::Tensor key_unions;
};

struct HeadProfile {
  // Whether the head has been profiled. If not, its curves are those of uniform attention.
  bool seen = false;
  // One minus the smallest fraction of the keys that holds 90% of a query's softmax weight.
  // `sparsity` and the three curves below are averaged over recent profiles.
  double sparsity = 0;
  KeptCurve curve = KeptCurve::Uniform();  // The kept mass at each density.
  // The kept mass with query groups of half the size.
  KeptCurve halved_curve = KeptCurve::Uniform();
  // The kept mass if keys were scored with the full queries and keys instead of the predictor.
  KeptCurve full_rank_curve = KeptCurve::Uniform();
  // `predictor_loss` and `key_unions` come from the last profile alone.
  double predictor_loss = 0;
  // The result of KeyUnionShares (see key_unions.h), or an empty list if it was not measured.
  std::vector<double> key_unions;
};

// In the averages, a measurement is weighted by `pairs`, its clip's number of unmasked query-key
// pairs, because attention's cost is proportional to that number.
class Profiler {
 public:
  explicit Profiler(const Options& options);

  // Adds a measurement of consecutive heads, whose queries could see `tokens` keys. Add does not
  // wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, int64_t pairs, const Measurement& measurement);
  // Returns this step's results from Add. The caller must all-reduce them before calling Finish.
  const at::Tensor& sums() const { return sums_; }
  // Merges this step's measurements into heads(), and waits for the device. A head's measurement is
  // dropped if it contains a NaN or an infinity.
  void Finish();

  // Returns every head of the model, in the order [blocks, heads].
  const std::vector<HeadProfile>& heads() const { return heads_; }
  // Returns the weighted mean of the `tokens` passed to Add, or 0 before the first profile.
  int64_t tokens() const { return tokens_; }

  // Replaces each head's `curve` by its `halved_curve`. Call this after halving the group size.
  void AdoptHalvedGroups();
  void Forget();

  // Returns the tensors that a checkpoint must hold. To restore a state, write into the returned
  // tensors, which are not copies, and then call Refresh.
  NamedTensors State() const { return {{"profile", smoothed_}}; }
  void Refresh();

 private:
  // This step's measurements, weighted by `pairs` and summed, as fp64 [blocks, heads, values] on
  // the device. The values are the total weight, `tokens`, and Measurement's flattened fields.
  at::Tensor sums_;
  // Exponentially decayed sums of `sums_` on the CPU, without `predictor_loss` and `key_unions`.
  at::Tensor smoothed_;
  std::vector<HeadProfile> heads_;
  int64_t tokens_ = 0;
};

}  // namespace dsv::sparsity
