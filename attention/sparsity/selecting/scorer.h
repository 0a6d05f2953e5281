// From queries and keys to their groups and selections, under each selector.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "attention/sparsity/density.h"
#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"
#include "attention/sparsity/selecting/token_order.h"
#include "attention/sparsity/token_range.h"
#include "kernels/grouping.h"
#include "kernels/sparse_attention.h"

namespace dsv::sparsity {

// The grid's queries that a rank has for some heads.
struct Queries {
  at::Tensor rows;  // [batch, heads, queries, head_dim]
  // The clip's tokens that these are, ascending: whole groups, or whole cells if groups are by
  // content. Empty: all of them.
  std::vector<TokenRange> held;
  // The places among those to select for, whole groups. Empty: all of them.
  std::vector<TokenRange> computed;
  // Their QueryFeatures. Ranks that share a cell must be given the very same; others may leave it.
  at::Tensor features;
};

// The arguments of kernels::SelectKeys and kernels::GroupScores.
struct Scoring {
  at::Tensor query_means;  // Place after place.
  at::Tensor keys;
  double scale = 1;
  kernels::ContentGroups groups;  // Its tensors are undefined if groups are by position.
  at::Tensor key_weights;
};

// The same groups, scored by the queries and keys themselves.
Scoring FullRankScoring(const at::Tensor& queries, const at::Tensor& keys, Scoring grouped = {});

// Selects key_counts[head] keys for each group that `queries` computes.
kernels::SparsePattern SelectPattern(const Scoring& scoring, const Queries& queries,
                                     std::vector<int64_t> key_counts, const KeyGeometry& geometry);

class Scorer {
 public:
  // `predictor` must outlive this. It may be null unless the selector is low-rank or groups are by
  // content.
  Scorer(const Options& options, const Predictor* predictor);

  Grouping grouping() const { return grouping_; }
  void set_grouping(Grouping grouping) { grouping_ = grouping; }

  // What grouping by content needs of some queries, token by token.
  at::Tensor QueryFeatures(const HeadSet& heads, const at::Tensor& queries) const;
  // All that scoring needs of some keys, token by token: their projection, the keys themselves, or
  // for the window nothing (an undefined tensor).
  at::Tensor KeyFeatures(const HeadSet& heads, const at::Tensor& keys) const;

  // `key_features` covers the whole grid.
  Scoring Score(const HeadSet& heads, const Queries& queries, const at::Tensor& key_features,
                const TokenGrid& grid, int64_t group_size) const;

 private:
  Scoring ScoreByContent(const HeadSet& heads, const Queries& queries,
                         const at::Tensor& key_features) const;
  Scoring ScoreByDistance(const HeadSet& heads, const Queries& queries, const TokenGrid& grid,
                          int64_t group_size) const;

  Selector selector_;
  Grouping grouping_;
  bool spares_tail_;  // Whether keys that the tail stands for well count for less.
  const Predictor* predictor_;
  // By grid and group size, for one clip and one head.
  mutable std::map<std::pair<TokenGrid, int64_t>, Scoring> windows_;
};

}  // namespace dsv::sparsity
