// A summary holds all that sparse attention needs to know about some keys besides the keys
// themselves. Nothing in it spans two segments (see attention/mask/mask.h), so the summaries of
// segments can simply be joined. attention/sparsity/selecting/scorer.h explains features, scorings,
// the order by content and the tail.

#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "attention/sparsity/selecting/scorer.h"

namespace dsv::attention {

// Tensors are [batch, heads, ...]. `features` is always defined, and each of the others only if the
// options use it.
struct KeySummary {
  at::Tensor features;
  at::Tensor weights;  // The factors on the keys' scores.
  // The keys' order by content, and its inverse. In both, index 0 is the first key of this summary.
  at::Tensor order;
  at::Tensor places;
  // The mean key and value of each run of 64 consecutive keys in that order.
  at::Tensor tail_key;
  at::Tensor tail_value;
};

// Summarises one segment, given its scoring. `key` and `value` are [batch, heads, tokens, dim], and
// may have fewer heads than the scoring.
KeySummary Summarise(const sparsity::Scoring& scoring, const at::Tensor& key,
                     const at::Tensor& value, bool tail);

// Returns the summary of all the parts' keys, end to end.
KeySummary Join(std::span<const KeySummary> parts);

// Overwrites the last part of a summary that Join made, with a part of the same size.
void ReplaceLast(const KeySummary& joined, const KeySummary& part);

// Returns a scoring that has the queries of each of `own` in turn, and the keys of `keys`. The keys
// of the queries' own tokens must come last in `keys`. `key_lengths` has the size of each segment
// of the keys, and `spans` has the ranges of keys that the queries see. Together they cover all the
// keys, and the selection kernel samples each range separately.
sparsity::Scoring JoinScorings(std::span<const sparsity::Scoring> own, const KeySummary& keys,
                               std::vector<int64_t> key_lengths,
                               const std::vector<kernels::Span>& spans);

}  // namespace dsv::attention
