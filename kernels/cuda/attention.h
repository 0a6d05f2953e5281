// The sparse attention kernels' arguments and launchers. Nothing here knows of PyTorch.
//
// The forward pass is Prepare, then a Forward. The backward pass is Prepare, a QueryGradient, a
// KeyValueGradient, then FinishGradients. Launchers only enqueue, and return the launch's status.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/rows.h"

namespace dsv::kernels::cuda {

// Lists are padded to a multiple of this, which every kernel's tile of keys divides.
inline constexpr int kListUnit = 128;

// How long one group's list is.
struct ListExtent {
  int length;  // A multiple of kListUnit.
  int biased;  // Entries before this one have a bias; it is a multiple of kListUnit too.
};

// What each group gathers: the tail, then padding, then its selected keys in ascending order. All
// that needs a bias thus sits in the first few tiles.
struct KeyLists {
  // A key's index, or `keys` plus a run's. Padding repeats a real entry, with a bias of -inf.
  int* entries;
  float* bias;          // [batch, heads, groups, bias_stride], to add before scaling.
  ListExtent* extents;  // [batch, heads, groups]
  int bias_stride;
  int capacity[kMaxHeads];         // The most keys that a group of the head may select.
  int stride[kMaxHeads];           // Between the lists of the head.
  int64_t first_entry[kMaxHeads];  // Where the head's lists, [batch, groups], start.
};

struct AttentionProblem {
  int batch, heads, queries, keys, dim;
  int group_size, groups;
  int runs;       // Words in a row of the selection.
  int tail_rows;  // `runs`, or 0 with no tail.
  float scale;
  Rows query, key, value, tail_key, tail_value, output;
  float* log_sum_exp;  // [batch, heads, queries]
  KeyLists lists;
  uint8_t heads_longest_first[kMaxHeads];
  // Where persistent kernels count the work that is taken; Prepare zeroes kWorkCounters of them.
  int* work_counters;
  bool computes_tail;  // Prepare writes tail_key and tail_value, which otherwise are given.
  int multiprocessors;
};

inline constexpr int kWorkCounters = 2;

struct GradientBuffers {
  Rows output, query, key, value;
  Rows tail_key, tail_value;  // Null when the tail's share goes back to the keys and values.
  // [batch, heads, groups * group_size] each, from QueryGradient to KeyValueGradient: minus the
  // base-2 log-sum-exp (-inf past the last query), and the dot product of output and its gradient.
  float* logit_offset;
  float* delta;
  // [batch, heads, keys + tail_rows, 2, dim]: the keys' gradient before scaling, then the values'.
  // QueryGradient zeroes it. Each 16 channels are in the order that KeyPair adds them.
  float* sums;
};

cudaError_t Prepare(const AttentionProblem& problem, const int64_t* selection, cudaStream_t stream);
cudaError_t FinishGradients(const AttentionProblem& problem, const GradientBuffers& gradients,
                            cudaStream_t stream);

// For compute capability 9.0, dim 128, and groups of 128 or 256.
namespace hopper {
cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream);
cudaError_t QueryGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                          cudaStream_t stream);
cudaError_t KeyValueGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                             cudaStream_t stream);
}  // namespace hopper

// For compute capability 8.0 and later, dim 32, 64, 96, 128 or 256, and groups of 32, 64, 128 or
// 256.
namespace portable {
cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream);
cudaError_t QueryGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                          cudaStream_t stream);
cudaError_t KeyValueGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                             cudaStream_t stream);
}  // namespace portable

}  // namespace dsv::kernels::cuda
