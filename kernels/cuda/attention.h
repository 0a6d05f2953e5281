// The sparse attention kernels' arguments and launchers. Nothing here knows of PyTorch.
//
// The forward pass is Prepare, then a Forward. The backward pass is Prepare, then a Backward,
// then FinishGradients. If the tail has gains, FindSlopes follows Prepare in both passes, and
// FinishSlopeGradient follows the Backward. Launchers only enqueue, and return their
// status.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/rows.h"
#include "kernels/cuda/segments.h"

namespace dsv::kernels::cuda {

// Lists are padded to a multiple of this, which every kernel's tile of keys divides.
inline constexpr int kListUnit = 128;

// Where one group's queries are, and how long its list is.
struct alignas(16) ListExtent {
  Range places;
  int length;  // A multiple of kListUnit.
  // The entries before this one are the tail and the padding, and have a bias. The rest of their
  // last kListUnit have a bias of zero.
  int biased;
};

// One head's row of SparsePattern::tail_gains.
struct TailGains {
  float lift, power, slope;
};

// What each group gathers: the tail's visible runs, then padding, then its selected and the global
// keys, ascending. All that needs a bias thus sits in the first few tiles.
struct KeyLists {
  // A key's index, or `keys` plus a run's. Padding repeats a real entry, with a bias of -inf.
  int* entries;
  float* bias;          // [batch, heads, groups, bias_stride], to add before scaling.
  ListExtent* extents;  // [batch, heads, groups]
  int bias_stride;
  int capacity[kMaxHeads];         // The pattern's key_counts.
  int stride[kMaxHeads];           // Between the lists of the head.
  int64_t first_entry[kMaxHeads];  // Where the head's lists, [batch, groups], start.
};

struct AttentionProblem {
  int batch, heads, queries, keys, dim;
  int grid_keys;            // The keys after these are global.
  const bool* global_mask;  // [batch, keys - grid_keys]
  int query_rows;           // The tensors' rows; `queries` counts the places in the order.
  const int* query_order;   // [batch, heads, queries], or null.
  const int* key_order;     // [batch, heads, grid_keys], or null.
  const int* key_places;    // Its inverse.
  int group_size, groups;
  Table<QuerySegment> segments;
  int words;  // In a row of the selection.
  Pieces<kKeyRun> runs;
  int tail_rows;                // The number of runs, or 0 with no tail.
  int visible_tail_rows;        // The most of those that one group sees.
  int key_heads;                // The number of heads of `key` and `value`.
  uint8_t key_head[kMaxHeads];  // The one that each head reads.
  float scale;
  Rows query, key, value, tail_key, tail_value, output;
  float* log_sum_exp;  // [batch, heads, query_rows]
  // These three are null unless the tail has gains.
  const TailGains* tail_gains;
  float* tail_log_sum_exp;  // The same as `log_sum_exp`, over the tail alone.
  Rows slopes;              // Each query segment has `dim` rows.
  KeyLists lists;
  uint8_t heads_longest_first[kMaxHeads];
  int* shared_counter;  // For one kernel's blocks to coordinate through; Prepare zeroes it.
  bool computes_tail;   // Prepare writes tail_key and tail_value, which otherwise are given.
  int multiprocessors;
};

// What one head's gradients can add up to; see half_sums.cuh.
struct GradientBounds {
  float upstream, query_squares, value_squares;
};

struct GradientBuffers {
  Rows output, query, key, value;
  Rows tail_key, tail_value;  // Null when the tail's share goes back to the keys and values.
  // [batch, heads, keys + tail_rows, 2, dim]: the keys' gradient before scaling, then the values'.
  // Within each 64 bytes, the 16 that one lane adds lie together.
  char* sums;
  // [batch, heads], as zeros, if the sums are fp16. It is null if they are fp32.
  GradientBounds* bounds;
  // The gradient of the problem's slopes. It starts as zeros, and is null unless the tail has
  // gains.
  float* slopes;
  // Only the portable kernels use this, and only if the tail has gains. It is shaped like
  // `log_sum_exp`, and starts as zeros. It holds the dot product of the output's gradient with what
  // the slope adds to the tail's values.
  float* tail_shifts;

  constexpr int SumBytes() const { return bounds == nullptr ? 4 : 2; }
};

// For a backward pass it also zeroes the sums and finds their bounds. A forward pass gives it empty
// `gradients`.
cudaError_t Prepare(const AttentionProblem& problem, const int64_t* selection,
                    const GradientBuffers& gradients, cudaStream_t stream);
cudaError_t FindSlopes(const AttentionProblem& problem, cudaStream_t stream);
// Passes the slopes' gradient on to the sums of the keys and values that they were made from.
cudaError_t FinishSlopeGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                                cudaStream_t stream);
cudaError_t FinishGradients(const AttentionProblem& problem, const GradientBuffers& gradients,
                            cudaStream_t stream);

// For compute capability 9.0, dim 64, 128 or 256, and groups of 128 or 256.
namespace hopper {

// The queries that one block of the backward pass holds: a whole group, if it has room.
constexpr int SliceQueries(const AttentionProblem& problem) {
  return problem.dim > 128 ? 128 : problem.group_size;
}
constexpr int SlicesPerHead(const AttentionProblem& problem) {
  return problem.groups * (problem.group_size / SliceQueries(problem));
}

// Which block of the backward pass takes what. Lists are numbered by head, longest first, then by
// batch and slice. The last are cut into pieces, so that all multiprocessors finish together.
struct BackwardSchedule {
  // Consecutive lists that are cut alike.
  struct Stretch {
    int first_block, first_list;
    int first_cut;  // How many lists before it are cut.
    int halvings;
  };
  static constexpr int kMaxStretches = 16;

  Stretch stretches[kMaxStretches];
  int stretch_count;
  int blocks, cut_lists;
  // [cut_lists, CutFloats], as zeros: where a list's pieces sum their queries' gradient.
  float* cut_sums;
};

// The sums, then a cache line that counts the pieces that are done.
constexpr int CutFloats(int queries, int dim) { return queries * dim + 32; }

BackwardSchedule ScheduleBackward(const AttentionProblem& problem);

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream);
cudaError_t Backward(const AttentionProblem& problem, const GradientBuffers& gradients,
                     const BackwardSchedule& schedule, cudaStream_t stream);
}  // namespace hopper

// For compute capability 8.0 and later, dim 32, 64, 96, 128 or 256, and groups of 32, 64, 128 or
// 256.
namespace portable {

// Scratch for the backward pass. Each is [batch, heads, groups * group_size], by place.
struct QueryScratch {
  float* logit_offset;  // As in QueryStatistics.
  float* delta;
  float* tail_delta;  // What the tail's entries take in its place.
  float* sums;        // Times dim: the queries' gradient before scaling.
};

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream);
// If the tail has gains, this precedes Backward. It fills `slopes` and `tail_shifts`, and writes
// the slope's part of the queries' gradient, before scaling, to `gradients.query`.
cudaError_t StartSlopeGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                               cudaStream_t stream);
cudaError_t Backward(const AttentionProblem& problem, const GradientBuffers& gradients,
                     const QueryScratch& scratch, cudaStream_t stream);
}  // namespace portable

}  // namespace dsv::kernels::cuda
