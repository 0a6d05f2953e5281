// Chooses the keys that each group of consecutive queries attends to.
//
// A selection is a bit mask, int64 [batch, heads, groups, ceil(keys / 64)]: bit b of word w says
// whether the group attends to key 64 w + b. Bits past the last key are zero. The mask's size does
// not depend on how many keys are selected.
//
// No function here waits for the device, and only RunMeans is differentiable.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/segments.h"

namespace dsv::kernels {

// Returns the mean of each `run` consecutive rows, mapping [batch, heads, rows, dim] to
// [batch, heads, ceil(rows / run), dim]. The last run may be short. If `lengths` divides the rows
// into segments, the runs restart in each segment.
at::Tensor RunMeans(const at::Tensor& rows, int64_t run, at::IntArrayRef lengths = {});

// A faster RunMeans(InOrder(queries, order), kQueryRun). Given `segments`, it returns the means of
// each query segment in turn.
at::Tensor QueryMeans(const at::Tensor& queries, const at::Tensor& order = {},
                      const Segments& segments = {});

// A faster RunMeans(InOrder(rows, order), kKeyRun). If `means` is defined, the result is written
// there. `means` may be a range of the rows of a contiguous tensor.
at::Tensor KeyMeans(const at::Tensor& rows, const at::Tensor& order, const at::Tensor& means);

// Results of GroupByContent (see grouping.h) that guide the selection. Either may be undefined.
struct SelectionHints {
  // Each query's position in the sorted order, which tells a group which tokens are its own. The
  // tensor covers the cells (blocks of kCell tokens) that contain the groups, from the start of the
  // first such cell. With segments, it covers all the queries that the caller holds.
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
// A query mean gives a key the weight min(1, exp(scale * mean . key) / (64 * total)). The total is
// a cheap softmax denominator: it samples every 13th key, and adds up the largest term of every
// four samples. A group's score for a key is the sum, over the four quarters of its means, of the
// largest weight in the quarter. These shortcuts are acceptable because scores only rank keys. If
// `keys` joins several ranges, `span_lengths` gives their lengths, and sampling restarts in each.
at::Tensor GroupScores(const at::Tensor& query_means, const at::Tensor& keys, int64_t group_size,
                       double scale, at::IntArrayRef span_lengths = {});

// Selects exactly key_counts[head] keys for each group: its own tokens first, and then the keys
// with the highest GroupScores. Scores are cut to eight significant bits, and ties go to the lower
// index. Scores below 2^-30 tie.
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

// These convert bool [..., keys] to int64 [..., ceil(keys / 64)], and back.
at::Tensor PackSelection(const at::Tensor& selected);
at::Tensor UnpackSelection(const at::Tensor& selection, int64_t keys);

}  // namespace dsv::kernels
