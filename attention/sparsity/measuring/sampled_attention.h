// Computes exact attention for a small sample of queries, and measures how much of their softmax
// weight (their mass) lies on the selected keys at each density (fraction of the keys attended to).
//
// A query group is a set of queries that attend to the same selected keys. A query's place is its
// index once the queries are sorted by group. A segment is a range of tokens whose queries all see
// the same keys under the attention mask; see attention/mask/mask.h.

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

  // Returns a sample that depends only on the arguments, so every rank draws the same one. Within a
  // group, all sampled queries come from the same half of the group, so that the sample can also be
  // used to measure groups of half the size.
  static QuerySample Draw(uint64_t seed, int64_t step, int64_t block, int64_t tokens,
                          int64_t group_size);

  // The sampled queries' places, one group after another, with the groups in ascending order.
  std::vector<int64_t> queries;
};

// Tensors are [batch, heads, ...] on the device. The tensors cover either a whole clip, or one
// segment's queries and the keys that those queries see. A Scoring argument must cover all queries,
// not just the sample.
class SampledAttention {
 public:
  // `order` has the index of the query at each place, like Scoring's `groups.query_order`. If
  // `order` is undefined, each query's place is its index.
  SampledAttention(const QuerySample& sample, const at::Tensor& queries, const at::Tensor& keys,
                   const at::Tensor& order = {});

  // Returns [batch, heads]: 1 minus the mean fraction of keys that holds 90% of a query's mass.
  at::Tensor Sparsity() const;

  // Returns [batch, heads, sampled groups, keys]: the keys' indices, in the order in which each
  // group would select them.
  at::Tensor Ranking(const Scoring& scoring, int64_t group_size) const;
  // Returns [batch, heads, KeptCurve::kPoints]: the mean fraction of a query's mass that lies on
  // the selected keys, at each density of a KeptCurve.
  at::Tensor KeptMass(const at::Tensor& ranking, const KeyGeometry& geometry) const;

  const at::Tensor& keys() const { return keys_; }
  const at::Tensor& scaled_queries() const { return scaled_queries_; }
  const at::Tensor& log_sum_exp() const { return log_sum_exp_; }
  const at::Tensor& probabilities() const { return probabilities_; }

 private:
  // The place of one query from each sampled group.
  std::vector<int64_t> anchors_;
  at::Tensor keys_;
  at::Tensor scaled_queries_;
  at::Tensor log_sum_exp_;    // [batch, heads, queries, 1]
  at::Tensor probabilities_;  // [batch, heads, groups, queries of a group, keys]
};

}  // namespace dsv::sparsity
