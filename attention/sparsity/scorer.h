// What each selector gives the selection kernel.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <utility>

#include "attention/sparsity/heads.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/predictor.h"
#include "attention/sparsity/token_order.h"

namespace dsv::sparsity {

// The arguments of kernels::SelectKeys and kernels::GroupScores.
struct Scoring {
  at::Tensor query_means;
  at::Tensor keys;
  double scale = 1;
};

// Consecutive queries of a clip, from the start of a group.
struct QuerySpan {
  at::Tensor rows;  // [batch, heads, queries, head_dim]
  int64_t first = 0;
};

Scoring FullRankScoring(const at::Tensor& queries, const at::Tensor& keys);

class Scorer {
 public:
  // `predictor` is for the low-rank selector only, and must outlive this.
  Scorer(Selector selector, const Predictor* predictor)
      : selector_(selector), predictor_(predictor) {}

  // All that scoring needs of some keys, token by token: their projection, the keys themselves, or
  // for the window nothing (an undefined tensor).
  at::Tensor KeyFeatures(const HeadSet& heads, const at::Tensor& keys) const;

  // `key_features` covers the whole clip.
  Scoring Score(const HeadSet& heads, const QuerySpan& queries, const at::Tensor& key_features,
                const TokenGrid& grid, int64_t group_size) const;

 private:
  Selector selector_;
  const Predictor* predictor_;
  // By grid and group size, for one clip and one head.
  mutable std::map<std::pair<TokenGrid, int64_t>, Scoring> windows_;
};

}  // namespace dsv::sparsity
