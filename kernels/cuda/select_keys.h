// The selection kernels' arguments; kernels/selection.h says what they compute.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "kernels/cuda/rows.h"
#include "kernels/cuda/segments.h"

namespace dsv::kernels::cuda {

template <int kRun>
struct MeansProblem {
  int batch, heads, count;
  int dim;  // A multiple of 8.
  Rows rows, means;
  const int* order;  // [batch, heads, count], or null.
  Pieces<kRun> runs;
};

// kRun, the number of rows in each mean, must be kQueryRun or kKeyRun.
template <int kRun>
cudaError_t RunMeans(const MeansProblem<kRun>& problem, cudaStream_t stream);

struct SelectionProblem {
  int batch, heads, means, keys;
  int rank;        // 16, 32, 64 or 128.
  int group_size;  // 32, 64, 128 or 256.
  int groups, runs;
  float scale;
  Rows query_means, key_rows;
  const int* query_places;  // [batch, heads, placed], or null.
  int placed;
  const float* key_weights;   // [batch, heads, keys], or null.
  int key_counts[kMaxHeads];  // If there is one segment.
  const int* segment_counts;  // [segments, heads], if there are more.
  int64_t* selection;         // [batch, heads, groups, runs]
  // Whether `selection` starts as zeros. It must, unless every group sees all keys in one span.
  bool cleared;
  // A team is the warps that select for one group of queries. In one turn, a block selects for up
  // to `teams` groups of one segment and head. Turns are ordered as this table is, then by batch
  // and head.
  Table<QuerySegment> segments;
  int blocks, turns, teams, team_warps;  // From ChooseGrid.
  uint32_t* levels;                      // Scratch, [blocks, teams, LevelPairs].
};

// Returns the size of a team's scratch row. Each element holds two levels (16-bit scores), and each
// visible range of keys is padded to a multiple of 128.
constexpr int64_t LevelPairs(const SelectionProblem& problem) {
  return (problem.runs + 2 * kMaxVisibleSpans) * 32;
}

// Chooses the launch's sizes, sorts `segments` into processing order, and numbers their turns.
void ChooseGrid(SelectionProblem& problem, std::vector<QuerySegment>& segments, int multiprocessors,
                int max_shared_bytes);
cudaError_t SelectKeys(const SelectionProblem& problem, cudaStream_t stream);

}  // namespace dsv::kernels::cuda
