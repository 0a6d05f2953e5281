// The selection kernels' arguments; kernels/selection.h says what they compute.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/rows.h"

namespace dsv::kernels::cuda {

struct QueryMeansProblem {
  int batch, heads, count;
  int dim;  // A multiple of 8.
  Rows queries, means;
  const int* order;  // [batch, heads, count], or null.
};

cudaError_t QueryMeans(const QueryMeansProblem& problem, cudaStream_t stream);

struct SelectionProblem {
  int batch, heads, means, keys;
  int rank;        // 16, 32, 64 or 128.
  int group_size;  // 32, 64, 128 or 256.
  int groups, first_group, runs;
  float scale;
  Rows query_means, key_rows;
  const int* query_places;  // [batch, heads, placed], or null.
  int placed;
  const float* key_weights;  // [batch, heads, keys], or null.
  int key_counts[kMaxHeads];
  int64_t* selection;             // [batch, heads, groups, runs]
  int blocks, teams, team_warps;  // From ChooseGrid.
  uint32_t* levels;               // Scratch, [blocks, teams, LevelPairs].
};

// Two 16-bit levels to an element, with room for a last step of 128 keys.
constexpr int64_t LevelPairs(const SelectionProblem& problem) { return (problem.runs + 1) * 32; }

void ChooseGrid(SelectionProblem& problem, int multiprocessors, int max_shared_bytes);
cudaError_t SelectKeys(const SelectionProblem& problem, cudaStream_t stream);

}  // namespace dsv::kernels::cuda
