// Choosing each query group's keys.
//
// A selection is a bit mask, int64 [batch, heads, groups, ceil(keys / 64)]: bit b of word w says
// whether the group attends to key 64 w + b. Bits past the last key are zero. Its size does not
// depend on density.
//
// Nothing here carries a gradient or waits for the device.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/segments.h"

namespace dsv::kernels {

// The mean of each `run` consecutive rows: [batch, heads, rows, dim] to
// [batch, heads, ceil(rows / run), dim]. The last run may be short. If the rows are segments of the
// given `lengths`, the runs start anew in each. Unlike the rest of this header, it is
// differentiable.
at::Tensor RunMeans(const at::Tensor& rows, int64_t run, at::IntArrayRef lengths = {});

// RunMeans(InOrder(queries, order), kQueryRun) with no gradient, and faster. Given `segments`, it
// returns the means of each query segment's places in turn.
at::Tensor QueryMeans(const at::Tensor& queries, const at::Tensor& order = {},
                      const Segments& segments = {});

// The tail's rows: RunMeans(InOrder(rows, order), kKeyRun) with no gradient, and faster. If `means`
// is defined, the result is written there. It may be a range of the rows of a contiguous tensor.
at::Tensor KeyMeans(const at::Tensor& rows, const at::Tensor& order, const at::Tensor& means);

// What grouping by content tells selection; see grouping.h. Either may be undefined.
struct SelectionHints {
  // The places of the queries in the cells that the groups lie in, from the start of the first
  // such cell. With segments, it has the places of all the queries that the caller holds. A group's
  // own tokens are then those that are placed in it.
  at::Tensor query_places;
  // fp32 [batch, heads, keys]: factors for the scores.
  at::Tensor key_weights;
};

// Each group's estimate of the attention that it pays to each key, [batch, heads, groups, keys], in
// fp32 or fp64. It builds the whole matrix, so it is for a few groups at a time.
//
//   query_means  [batch, heads, ceil(queries / 16), rank]
//   keys         [batch, heads, keys, rank]
//
// Each query mean weighs a key by exp(scale * mean . key), over 64 times a total that takes every
// 13th key and counts the largest of every four of those; no weight is more than 1. A group's score
// is the sum, over its four quarters, of the largest weight in the quarter. This spares most of a
// softmax's work; scores only rank keys. If the keys are several visible spans joined together,
// `span_lengths` gives their lengths, and the sample starts anew in each.
at::Tensor GroupScores(const at::Tensor& query_means, const at::Tensor& keys, int64_t group_size,
                       double scale, at::IntArrayRef span_lengths = {});

// Selects exactly key_counts[head] keys for each group: its own tokens first, then by GroupScores
// cut to eight significant bits, with ties to the lower index. Scores below 2^-30 tie.
//
// Group g's own tokens are the `group_size` keys from first_query + g * group_size, so a caller
// that holds part of the queries passes where that part starts, a multiple of `group_size`.
//
// With `segments`, a group scores only the keys that it may see. `key_counts` is then
// [query segments, heads], flattened, and `first_query` must be 0.
at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints = {},
                      const Segments& segments = {});

// bool [..., keys] to int64 [..., ceil(keys / 64)], and back.
at::Tensor PackSelection(const at::Tensor& selected);
at::Tensor UnpackSelection(const at::Tensor& selection, int64_t keys);

}  // namespace dsv::kernels
