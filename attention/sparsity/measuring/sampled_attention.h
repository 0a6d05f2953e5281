// Exact attention for a few queries, and what selection keeps of it.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/density.h"
#include "attention/sparsity/selecting/scorer.h"

namespace dsv::sparsity {

// A few queries from each of a few groups.
struct QuerySample {
  static constexpr int64_t kGroups = 8;
  static constexpr int64_t kQueriesPerGroup = 8;

  // It depends on its arguments alone. A group's queries all come from one half of it, so that the
  // sample serves for halved groups too.
  static QuerySample Draw(uint64_t seed, int64_t step, int64_t block, int64_t tokens,
                          int64_t group_size);

  std::vector<int64_t> queries;  // Their places, group after group, the groups ascending.
};

// Tensors are whole clips, [batch, heads, ...] on the device, and scorings cover all their queries.
class SampledAttention {
 public:
  // `order` is the scorings' order of the queries; it may be undefined.
  SampledAttention(const QuerySample& sample, const at::Tensor& queries, const at::Tensor& keys,
                   const at::Tensor& order = {});

  // One minus the share of keys that hold 90% of a query's mass.
  at::Tensor Sparsity() const;

  // [batch, heads, sampled groups, keys]: the keys, in the order in which selection takes them.
  at::Tensor Ranking(const Scoring& scoring, int64_t group_size) const;
  // The points of a KeptCurve.
  at::Tensor KeptMass(const at::Tensor& ranking, const KeyGeometry& geometry) const;
  // Means over the queries: the exact output's squared norm, and then that of sparse attention's
  // error at each of `densities`. `key_order` gives the tail's runs; it may be undefined.
  at::Tensor SquaredErrors(const at::Tensor& ranking, const at::Tensor& values,
                           const at::Tensor& key_order, const KeyGeometry& geometry,
                           const std::vector<double>& densities) const;

 private:
  std::vector<int64_t> anchors_;  // One place of each sampled group.
  at::Tensor keys_;
  at::Tensor scaled_queries_;
  at::Tensor log_sum_exp_;    // [batch, heads, queries, 1]
  at::Tensor probabilities_;  // [batch, heads, groups, queries of a group, keys]
};

}  // namespace dsv::sparsity
