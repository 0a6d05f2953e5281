// These functions run dense attention under a mask (see attention/mask/mask.h). They never build a
// mask tensor. For each range of queries that all see the same keys, they call an unmasked kernel
// on just those keys.
//
// Tensors are [batch, heads, tokens, dim], with the last dimension contiguous. Under grouped-query
// attention, the keys and values have fewer heads than the queries, and consecutive query heads
// share each key head.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "attention/mask/mask.h"
#include "attention/sparsity/dense_attention.h"
#include "attention/sparsity/token_range.h"

namespace dsv::sparsity {

// A DensePiece is a range of consecutive queries that all see the same keys.
struct DensePiece {
  int64_t queries = 0;  // The number of queries.
  std::vector<TokenRange> keys;
  DenseState state;
};

// Divides the queries in the token ranges `held` into DensePieces. The video's tokens are followed
// by `global_tokens` other tokens, such as text, which every query sees. `key_bias` is the result
// of KeyBias for the global tokens, or undefined if no global token is padding.
std::vector<DensePiece> CutIntoPieces(const mask::Mask& video, int64_t global_tokens,
                                      std::span<const TokenRange> held, const at::Tensor& key_bias);

// Returns attention's output. `query` holds the queries of all `pieces`, one piece after another.
at::Tensor MaskedAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           std::vector<DensePiece>& pieces);

// If `sums.key` and `sums.value` are defined, the gradients of the keys and values are added to
// those two tensors in place, and the totals are returned.
kernels::AttentionGradients MaskedAttentionBackward(const at::Tensor& output_gradient,
                                                    const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value,
                                                    const at::Tensor& output,
                                                    std::span<const DensePiece> pieces,
                                                    kernels::AttentionGradients sums = {});

// Concatenates the tokens of `rows` that lie in `ranges`. With a single range, the result is a
// view.
at::Tensor TokensIn(const at::Tensor& rows, std::span<const TokenRange> ranges);

// Concatenates `parts` along the token axis. The result is laid out in memory as [batch, tokens,
// heads, dim], as a model's activations are.
at::Tensor JoinTokens(std::vector<at::Tensor> parts);

}  // namespace dsv::sparsity
