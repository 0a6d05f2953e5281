// Each head's statistics, from exact attention for a few sampled queries.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/density.h"
#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/scorer.h"

namespace dsv::sparsity {

// A few queries from each of a few groups.
struct QuerySample {
  static constexpr int64_t kGroups = 8;
  static constexpr int64_t kQueriesPerGroup = 8;

  // It depends on its arguments alone. A group's queries all come from one half of it, so that the
  // sample serves for halved groups too.
  static QuerySample Draw(uint64_t seed, int64_t step, int64_t block, int64_t tokens,
                          int64_t group_size);

  std::vector<int64_t> queries;  // Group after group, the groups ascending.
};

// Exact attention for a sample. The results are [batch, heads, ...], on the device.
class SampledAttention {
 public:
  // `queries` holds the sample's rows alone.
  SampledAttention(const QuerySample& sample, const at::Tensor& queries, const at::Tensor& keys);

  // One minus the share of keys that hold 90% of a query's mass.
  at::Tensor Sparsity() const;
  // The points of a MassCurve, for a scoring of all the clip's queries.
  at::Tensor KeptMass(const Scoring& scoring, const KeyGeometry& geometry) const;

 private:
  std::vector<int64_t> anchors_;  // One query of each sampled group.
  at::Tensor probabilities_;      // [batch, heads, groups, queries of a group, keys]
};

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
  // Smoothed over recent profiles. Until the first, every head looks uniform.
  double sparsity = 0;
  MassCurve curve = MassCurve::Uniform();
  MassCurve halved_curve = MassCurve::Uniform();     // With groups of half the size.
  MassCurve full_rank_curve = MassCurve::Uniform();  // What the predictor is judged against.
  // From the last profile alone.
  double predictor_loss = 0;
  std::vector<double> key_unions;  // See KeyUnionShares; empty if not measured.
};

// Averages measurements over clips and ranks, and smooths them over time. A clip counts by its
// pairs of queries and keys, as its cost does.
class Profiler {
 public:
  explicit Profiler(const Options& options);

  // For consecutive heads. It does not wait for the device.
  void Add(const HeadSet& heads, int64_t tokens, const Measurement& measurement);
  // Sum it over ranks before Finish.
  const at::Tensor& sums() const { return sums_; }
  // Ends a step that profiled, and waits for the device. Heads that were not finite are left out.
  void Finish();

  // Block after block.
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
