// The grouping kernel's arguments; kernels/grouping.h says what it computes.

#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/rows.h"
#include "kernels/cuda/segments.h"

namespace dsv::kernels::cuda {

struct GroupingProblem {
  // The queries or the keys. Outputs are [batch, heads, rows].
  struct Side {
    Rows features;
    int rows;
    Pieces<kCell> cells;
    int leaf;  // Recursive halving stops at clusters of this many rows.
    int* order;
    int* places;
    float* distances;  // May be null.
    void* rounded;     // Scratch: 16 bytes a row.
  };

  int batch, heads;
  Side queries, keys;
  int blocks_per_cell = 1;  // 1, 2 or 4.
};

cudaError_t GroupByContent(const GroupingProblem& problem, cudaStream_t stream);

}  // namespace dsv::kernels::cuda
