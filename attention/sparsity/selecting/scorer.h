// This file groups a head's queries, scores the keys for each group, and selects the best keys.
//
// - A query group is a set of queries that share one selection of keys. Groups by position are
//   consecutive tokens, and groups by content are queries with similar features.
// - Features are the low-rank projections of queries and keys that the Predictor computes.
// - A cell is a range of 8,192 tokens that starts at a multiple of that size. Grouping by content
//   sorts the tokens within each cell, and a token's place is its index after that sort.
// - The selector is the source of the scores: the features (low-rank), the queries and keys
//   themselves (full-rank), or distance in the video (window).
// - A segment is a range of tokens whose queries all see the same keys; see attention/mask/mask.h.
//   Groups, cells and the tail's runs (below) are counted from the start of each segment.
// - The tail approximates the keys that were not selected by one mean for each run of 64 keys.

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

// The video queries that one rank holds for some heads.
struct Queries {
  at::Tensor rows;  // [batch, heads, queries, head_dim]
  // The tokens whose queries are in `rows`, as ascending ranges of whole groups, or of whole cells
  // if groups are by content. An empty list means all the queries.
  std::vector<TokenRange> received;
  // The part of `received` for which keys are selected, as ranges of places that cover whole
  // groups. An empty list means all of `received`.
  std::vector<TokenRange> computed;
  // The result of Scorer::QueryFeatures for `rows`, or undefined to let the Scorer compute it.
  // Ranks that split one cell must pass bit-identical features, so that they form the same groups.
  at::Tensor features;
};

// The arguments from which kernels::SelectKeys and kernels::GroupScores compute scores.
struct Scoring {
  // The mean of the queries, or of their features, over each run of 16 consecutive places.
  at::Tensor query_means;
  at::Tensor keys;
  double scale = 1;
  kernels::ContentGroups groups;  // Holds undefined tensors if groups are by position.
  // An optional factor for each key, which multiplies that key's score.
  at::Tensor key_weights;
  // The attention mask's segments, or empty if there is only one. With several segments,
  // `query_means` covers only Queries::computed, instead of all of Queries::received.
  kernels::Segments segments;
};

// Returns a Scoring that keeps the query groups of `grouped`, but scores with the full queries and
// keys instead of their features.
Scoring FullRankScoring(const at::Tensor& queries, const at::Tensor& keys, Scoring grouped = {});

// Selects key_counts[head] keys for each group in `queries.computed`, and returns the selection in
// the attention kernel's format. With several segments, `key_counts` is [segments, heads].
kernels::SparsePattern SelectPattern(const Scoring& scoring, const Queries& queries,
                                     std::vector<int64_t> key_counts, const KeyGeometry& geometry);

class Scorer {
 public:
  // `predictor` must outlive this object. A predictor is required for the low-rank selector and for
  // grouping by content, and may otherwise be null.
  Scorer(const Options& options, const Predictor* predictor);

  Grouping grouping() const { return grouping_; }
  void set_grouping(Grouping grouping) { grouping_ = grouping; }

  // Returns each query's features, from which groups by content are formed.
  at::Tensor QueryFeatures(const HeadSet& heads, const at::Tensor& queries) const;
  // Returns the `key_features` argument of Score: the keys' features for the low-rank selector, the
  // keys themselves for the full-rank selector, and an undefined tensor for the window selector.
  // Under grouped-query attention `keys` has fewer heads, but the result has heads.size() heads.
  at::Tensor KeyFeatures(const HeadSet& heads, const at::Tensor& keys) const;

  // Groups the queries and returns what is needed to score keys for them. `key_features` must cover
  // all of the video's tokens.
  Scoring Score(const HeadSet& heads, const Queries& queries, const at::Tensor& key_features,
                const mask::Mask& video, int64_t group_size) const;

 private:
  Scoring ScoreByContent(const HeadSet& heads, const Queries& queries,
                         const at::Tensor& key_features, Scoring scoring,
                         at::IntArrayRef received_lengths) const;
  Scoring ScoreByDistance(const HeadSet& heads, const Queries& queries, const TokenGrid& grid,
                          int64_t group_size) const;

  Selector selector_;
  Grouping grouping_;
  // Whether to lower the score of a key that is close to its run's mean. The tail approximates such
  // a key well, so selecting it gains little.
  bool spares_tail_;
  const Predictor* predictor_;
  // Caches the window selector's Scoring, which is the same for all heads, by grid and group size.
  mutable std::map<std::pair<TokenGrid, int64_t>, Scoring> windows_;
};

}  // namespace dsv::sparsity
