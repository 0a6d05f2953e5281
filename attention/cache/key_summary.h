// A KeySummary holds what sparse attention computes from a range of keys before selecting some of
// those keys. A key cache keeps one summary for each segment (a range of frames; see
// attention/mask/mask.h). No value in a summary depends on another segment, so the summary of
// several segments is the concatenation of their summaries.

#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "attention/sparsity/selecting/scorer.h"

namespace dsv::attention {

// Tensors are [batch, heads, ...]. `features` is always defined. The other tensors are defined only
// if the sparsity options call for them.
struct KeySummary {
  at::Tensor features;  // The keys' projections, which are used to score the keys.
  at::Tensor weights;   // One factor per key, which multiplies the key's score.
  // `order` is a permutation that puts similar keys next to each other, and `places` is its
  // inverse. In both, index 0 is the first key of this summary.
  at::Tensor order;
  at::Tensor places;
  // These are the mean key and the mean value of each run of 64 consecutive tokens in `order`.
  // Attention uses the means, called the tail, in place of the keys that were not selected.
  at::Tensor tail_key;
  at::Tensor tail_value;
};

// Summarises one segment. `scoring` is the result of Scorer::Score for the segment. `key` and
// `value` are [batch, heads, tokens, dim], and may have fewer heads than `scoring`. If
// `destination.tail_key` and `destination.tail_value` are defined, the means are written there,
// which saves a later copy.
KeySummary Summarise(const sparsity::Scoring& scoring, const at::Tensor& key,
                     const at::Tensor& value, bool tail, const KeySummary& destination = {});

KeySummary Join(std::span<const KeySummary> parts);

// `joined` is a result of Join, and `last` was the last of Join's `parts`. Returns views of the
// entries of `joined` that came from `last`.
KeySummary ViewOfLast(const KeySummary& joined, const KeySummary& last);

// Copies `part` into `view`, a result of ViewOfLast. `first_key` is the index, in the joined
// summary, of the view's first key.
void Overwrite(const KeySummary& view, const KeySummary& part, int64_t first_key);

// Builds the Scoring from which a chunk (a few frames) selects among the chunk's visible keys.
// - `own` has a Scoring for each of the chunk's segments. The result takes its queries from `own`.
// - `keys` summarises all the visible keys, with the chunk's own keys last.
// - `key_lengths` has the number of keys in each segment of `keys`.
// - `spans` divides `keys` into ranges of keys that are consecutive in the video.
sparsity::Scoring JoinScorings(std::span<const sparsity::Scoring> own, const KeySummary& keys,
                               std::vector<int64_t> key_lengths,
                               const std::vector<kernels::Span>& spans);

}  // namespace dsv::attention
