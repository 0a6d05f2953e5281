// Each head's statistics, averaged over clips and ranks and smoothed over time.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/density.h"
#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"

namespace dsv::sparsity {

// What one profile found for some heads, [batch, heads, ...]. What is undefined counts as zero.
struct Measurement {
  at::Tensor sparsity;
  at::Tensor curve;
  at::Tensor halved_curve;
  at::Tensor full_rank_curve;
  at::Tensor predictor_loss;
  at::Tensor key_unions;
};

struct HeadProfile {
  bool seen = false;  // Until a head has been profiled, it looks uniform.
  // These are smoothed over recent profiles.
  double sparsity = 0;
  KeptCurve curve = KeptCurve::Uniform();
  KeptCurve halved_curve = KeptCurve::Uniform();     // With groups of half the size.
  KeptCurve full_rank_curve = KeptCurve::Uniform();  // What the predictor is judged against.
  // These come from the last profile alone.
  double predictor_loss = 0;
  std::vector<double> key_unions;  // See KeyUnionShares; empty if not measured.
};

// Averages measurements over clips and ranks, and smooths them over time. A clip counts by its
// pairs of queries and keys, as its cost does.
class Profiler {
 public:
  explicit Profiler(const Options& options);

  // Adds a measurement of consecutive heads. It does not wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, const Measurement& measurement);
  // The caller sums this over the ranks before Finish.
  const at::Tensor& sums() const { return sums_; }
  // Ends a step that profiled, and waits for the device. Heads that were not finite are left out.
  void Finish();

  // The heads are listed block after block.
  const std::vector<HeadProfile>& heads() const { return heads_; }
  // The typical size of the profiled clips; 0 before the first profile.
  int64_t tokens() const { return tokens_; }

  void AdoptHalvedGroups();
  void Forget();

  // The tensors that a checkpoint must hold; they are not copies. Call Refresh after writing them.
  NamedTensors State() const { return {{"profile", smoothed_}}; }
  void Refresh();

 private:
  at::Tensor sums_;      // fp64 [blocks, heads, columns], on the device: this step's, weighted.
  at::Tensor smoothed_;  // The same for the columns that are smoothed, on the CPU.
  std::vector<HeadProfile> heads_;
  int64_t tokens_ = 0;
};

}  // namespace dsv::sparsity
