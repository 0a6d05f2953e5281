// The arguments of the kernel behind kernels::LowRankProducts. Matrices are dense and start at a
// multiple of 16 bytes. They are bf16 where they have no type.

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
  int strips;           // Blocks for each slab.
  const void* matrix;   // [rows, width]
  const void* factor;   // [rank, width]
  const void* weights;  // [rows, rank]
  void* projected;      // [rows, rank]
  float* weighed;       // [rank, width]
  // Each block writes its own term of both results, which keeps their sums repeatable.
  float* projected_terms;  // [slabs, rows, rank]
  float* weighed_terms;    // [strips, rank, width]
};

cudaError_t LowRankProducts(const LowRankProblem& problem, cudaStream_t stream);

}  // namespace dsv::kernels::cuda
