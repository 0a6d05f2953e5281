// The arguments and launchers of the sparse attention kernels. They do not depend on PyTorch.
//
// A group of queries attends to a list of entries: its selected keys, the global keys that every
// query sees, and the tail. The tail approximates the unselected keys with one mean for each run of
// 64 keys. Its optional gains correct those means, partly through a matrix called the slope (see
// kernels/sparse_attention.h). A place is a position in `query_order` or `key_order`.
//
// The forward pass calls Prepare and Forward. The backward pass calls Prepare, Backward and
// FinishGradients. If the tail has gains, FindSlopes follows Prepare in both passes, and
// FinishSlopeGradient follows Backward. The launchers only enqueue work, and return the CUDA
// status.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/rows.h"
#include "kernels/cuda/segments.h"

namespace dsv::kernels::cuda {

// Lists are padded to a multiple of this length, which is a multiple of every kernel's tile size.
inline constexpr int kListUnit = 128;

// Where one group's queries are, and how long its list is.
struct alignas(16) ListExtent {
  Range places;
  int length;  // A multiple of kListUnit.
  // The number of leading entries that have a bias, which are the tail and the padding. Zero biases
  // follow them, up to the next multiple of kListUnit.
  int biased;
};

// One head's row of SparsePattern::tail_gains.
struct TailGains {
  float lift, power, slope;
};

// Each group's list has the visible runs of the tail, then padding, then the selected and global
// keys in ascending order. So only the first few tiles need a bias.
struct KeyLists {
  // An entry is a key's index, or `keys` + a run's index. Padding repeats one, with bias -inf.
  int* entries;
  float* bias;          // [batch, heads, groups, bias_stride], to add before scaling.
  ListExtent* extents;  // [batch, heads, groups]
  int bias_stride;
  int capacity[kMaxHeads];         // The pattern's key_counts.
  int stride[kMaxHeads];           // The number of entries from one of a head's lists to the next.
  int64_t first_entry[kMaxHeads];  // Where the head's lists, [batch, groups], start.
};

struct AttentionProblem {
  int batch, heads, queries, keys, dim;
  int grid_keys;            // The keys after these are global.
  const bool* global_mask;  // [batch, keys - grid_keys]
  int query_rows;  // The number of rows in `query`. `queries` is the length of `query_order`.
  const int* query_order;  // [batch, heads, queries], or null.
  const int* key_order;    // [batch, heads, grid_keys], or null.
  const int* key_places;   // The inverse of `key_order`.
  int group_size, groups;
  Table<QuerySegment> segments;
  int words;  // The number of 64-bit words in a row of the selection.
  Pieces<kKeyRun> runs;
  int tail_rows;                // The number of runs, or 0 with no tail.
  int visible_tail_rows;        // The largest number of runs that one group sees.
  int key_heads;                // The number of heads of `key` and `value`.
  uint8_t key_head[kMaxHeads];  // The head of `key` and `value` that each query head reads.
  float scale;
  Rows query, key, value, tail_key, tail_value, output;
  float* log_sum_exp;  // [batch, heads, query_rows]
  // These three are null unless the tail has gains.
  const TailGains* tail_gains;
  float* tail_log_sum_exp;  // The same as `log_sum_exp`, over the tail alone.
  Rows slopes;              // Each query segment has `dim` rows.
  KeyLists lists;
  uint8_t heads_longest_first[kMaxHeads];
  int* shared_counter;  // A kernel's blocks coordinate through this. Prepare zeroes it.
  bool computes_tail;   // Whether Prepare writes tail_key and tail_value, or the caller gives them.
  int multiprocessors;
};

// Bounds on one head's gradients, which set the scale of its fp16 sums; see half_sums.cuh.
struct GradientBounds {
  float upstream, query_squares, value_squares;
};

struct GradientBuffers {
  Rows output, query, key, value;
  // Null if the tail's gradient is added to the gradients of `key` and `value`.
  Rows tail_key, tail_value;
  // [batch, heads, keys + tail_rows, 2, dim]: the keys' gradient before scaling, then the values'
  // gradient. Each 64 bytes are permuted so that the 16 bytes that one lane adds are contiguous.
  char* sums;
  // [batch, heads], initially zero, if the sums are fp16. It is null if they are fp32.
  GradientBounds* bounds;
  // The slopes' gradient, initially zero. It is null unless the tail has gains.
  float* slopes;
  // Only the portable kernels use this, and only if the tail has gains. It is shaped like
  // `log_sum_exp`, and starts as zeros. It holds the dot product of the output's gradient with what
  // the slope adds to the tail's values.
  float* tail_shifts;

  constexpr int SumBytes() const { return bounds == nullptr ? 4 : 2; }
};

// Builds the lists and the tail's means. For a backward pass, it also zeroes the sums and finds
// their bounds. For a forward pass, `gradients` is empty.
cudaError_t Prepare(const AttentionProblem& problem, const int64_t* selection,
                    const GradientBuffers& gradients, cudaStream_t stream);
cudaError_t FindSlopes(const AttentionProblem& problem, cudaStream_t stream);
// Backpropagates the slopes' gradient into the gradient sums of the keys and values.
cudaError_t FinishSlopeGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                                cudaStream_t stream);
cudaError_t FinishGradients(const AttentionProblem& problem, const GradientBuffers& gradients,
                            cudaStream_t stream);

// For compute capability 9.0, dim 64, 128 or 256, and groups of 128 or 256.
namespace hopper {

// Returns the size of a slice: the queries that one thread block of the backward pass holds. A
// slice is a whole group if the block has room for one.
constexpr int SliceQueries(const AttentionProblem& problem) {
  return problem.dim > 128 ? 128 : problem.group_size;
}
constexpr int SlicesPerHead(const AttentionProblem& problem) {
  return problem.groups * (problem.group_size / SliceQueries(problem));
}

// Assigns the backward pass's lists to thread blocks. Lists are ordered by head, starting with the
// head whose lists are longest, and then by batch and slice. The last lists are cut into pieces, so
// that all multiprocessors finish together.
struct BackwardSchedule {
  // Consecutive lists that are each cut into 2^halvings pieces.
  struct Stretch {
    int first_block, first_list;
    int first_cut;  // The number of earlier lists that are cut.
    int halvings;
  };
  static constexpr int kMaxStretches = 16;

  Stretch stretches[kMaxStretches];
  int stretch_count;
  int blocks, cut_lists;
  // [cut_lists, CutFloats], initially zero. A list's pieces add up the queries' gradient here.
  float* cut_sums;
};

// Returns the floats that a cut list needs: its sums, and a cache line that counts finished pieces.
constexpr int CutFloats(int queries, int dim) { return queries * dim + 32; }

BackwardSchedule ScheduleBackward(const AttentionProblem& problem);

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream);
cudaError_t Backward(const AttentionProblem& problem, const GradientBuffers& gradients,
                     const BackwardSchedule& schedule, cudaStream_t stream);
}  // namespace hopper

// For compute capability 8.0+, dim 32, 64, 96, 128 or 256, and groups of 32, 64, 128 or 256.
namespace portable {

// Scratch memory for the backward pass. Each array is [batch, heads, groups * group_size].
struct QueryScratch {
  float* logit_offset;  // As in QueryStatistics.
  float* delta;
  float* tail_delta;  // Replaces `delta` for the tail's entries.
  float* sums;        // The queries' gradient before scaling, with `dim` values for each query.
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
