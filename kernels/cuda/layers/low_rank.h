// The arguments of the kernel for kernels::LowRankProducts. Matrices are contiguous and 16-byte
// aligned. A void pointer points to bf16.

#pragma once

#include <cuda_runtime_api.h>

namespace dsv::kernels::cuda {

inline constexpr int kMostRank = 32;
// A block takes a slab of kSlabColumns columns, kSlabTileRows rows at a time.
inline constexpr int kSlabColumns = 1024;
inline constexpr int kSlabTileRows = 16;

struct LowRankProblem {
  int rows;
  int width, rank;      // Multiples of 8.
  int strips;           // The number of blocks for each slab.
  const void* matrix;   // [rows, width]
  const void* factor;   // [rank, width]
  const void* weights;  // [rows, rank]
  void* projected;      // [rows, rank]
  float* weighed;       // [rank, width]
  // Each block writes its own partial results here, which keeps the final sums deterministic.
  float* projected_terms;  // [slabs, rows, rank]
  float* weighed_terms;    // [strips, rank, width]
};

cudaError_t LowRankProducts(const LowRankProblem& problem, cudaStream_t stream);

}  // namespace dsv::kernels::cuda
