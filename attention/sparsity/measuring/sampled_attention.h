// This file computes exact attention for a small sample of queries, and measures how much of it the
// selected keys would hold at each density (the share of the keys that are attended to).
//
// A query group is a set of queries that share one selection of keys, and a place is an index into
// the order in which each group's queries are consecutive. A query's mass is its attention weights.
// A segment is a range of tokens whose queries all see the same keys; see attention/mask/mask.h.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/density.h"
#include "attention/sparsity/selecting/scorer.h"

namespace dsv::sparsity {

// A sample has a few queries from each of a few groups.
struct QuerySample {
  static constexpr int64_t kGroups = 8;
  static constexpr int64_t kQueriesPerGroup = 8;

  // Returns a sample that depends on the arguments alone, so every rank draws the same. A group's
  // queries all come from one half of it, so the sample also serves for groups of half the size.
  static QuerySample Draw(uint64_t seed, int64_t step, int64_t block, int64_t tokens,
                          int64_t group_size);

  // The queries' places, group after group, with the groups in ascending order.
  std::vector<int64_t> queries;
};

// Tensors are [batch, heads, ...] on the device and cover a whole clip, or one segment's queries
// and the keys that they see. A Scoring that is passed in must cover all of those queries.
class SampledAttention {
 public:
  // `order` gives the query at each place, as the Scoring's `groups.query_order` does. If it is
  // undefined, the queries are in their own order.
  SampledAttention(const QuerySample& sample, const at::Tensor& queries, const at::Tensor& keys,
                   const at::Tensor& order = {});

  // Returns [batch, heads]: one minus the mean share of keys that hold 90% of a query's mass.
  at::Tensor Sparsity() const;

  // Returns [batch, heads, sampled groups, keys]: the keys' indices, in the order in which each
  // group would select them.
  at::Tensor Ranking(const Scoring& scoring, int64_t group_size) const;
  // Returns [batch, heads, KeptCurve::kPoints]: the mean share of a query's mass that lies on the
  // selected keys, at each point's density.
  at::Tensor KeptMass(const at::Tensor& ranking, const KeyGeometry& geometry) const;

  const at::Tensor& keys() const { return keys_; }
  const at::Tensor& scaled_queries() const { return scaled_queries_; }
  const at::Tensor& log_sum_exp() const { return log_sum_exp_; }
  const at::Tensor& probabilities() const { return probabilities_; }

 private:
  // This has the place of one query from each sampled group.
  std::vector<int64_t> anchors_;
  at::Tensor keys_;
  at::Tensor scaled_queries_;
  at::Tensor log_sum_exp_;    // [batch, heads, queries, 1]
  at::Tensor probabilities_;  // [batch, heads, groups, queries of a group, keys]
};

}  // namespace dsv::sparsity
