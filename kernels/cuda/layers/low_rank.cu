// Computes matrix * factor^T (`projected`) and weights^T * matrix (`weighed`) in one pass over the
// matrix. A LoRA's gradients need both.
//
// A block handles a slab of kSlabColumns columns, and every `strips`-th tile of 16 rows. A warp
// keeps its columns of `factor` and `weighed` in registers. The warps add up each tile's part of
// `projected` in shared memory.

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/layers/low_rank.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// A piece is 16 bytes: eight values.
constexpr int kSlabPieces = kSlabColumns / 8;
constexpr int kRankPieces = kMostRank / 8;
constexpr int kWarpPieces = kSlabPieces / kWarps;

// Pieces are swizzled, so that eight rows of a column lie in different banks.
struct Stage {
  uint4 rows[kSlabTileRows][kSlabPieces];
  uint4 weights[kSlabTileRows][kRankPieces];

  DSV_DEVICE uint32_t Row(int row, int piece) const {
    return SharedAddress(&rows[row][piece ^ row % 8]);
  }
  DSV_DEVICE uint32_t Weight(int row, int piece) const {
    return SharedAddress(&weights[row][piece ^ row / 2 % 4]);
  }
};

struct Shared {
  Stage stages[2];
  // Each warp's accumulators, as [piece of the rank][half][lane].
  float2 projected[kWarps][kThreads];
};
static_assert(kThreads == kRankPieces * 2 * 32);

// Starts loading a tile. Elements outside the matrices are filled with zeros.
DSV_DEVICE void Fetch(const LowRankProblem& problem, int first_row, const Stage& stage) {
  const auto copy = [&](uint32_t to, const void* matrix, int pieces, int row, int piece) {
    const bool valid = first_row + row < problem.rows && piece < pieces;
    const int64_t at = valid ? int64_t{first_row + row} * pieces + piece : 0;
    Copy16OrZero(to, static_cast<const uint4*>(matrix) + at, valid);
  };
#pragma unroll
  for (int i = 0; i < kSlabTileRows * kSlabPieces; i += kThreads) {
    const int row = (i + threadIdx.x) / kSlabPieces, piece = threadIdx.x % kSlabPieces;
    copy(stage.Row(row, piece), problem.matrix, problem.width / 8, row,
         blockIdx.x * kSlabPieces + piece);
  }
  if (const int row = threadIdx.x / kRankPieces, piece = threadIdx.x % kRankPieces;
      row < kSlabTileRows) {
    copy(stage.Weight(row, piece), problem.weights, problem.rank / 8, row, piece);
  }
  EndCopyBatch();
}

// Prefetches to L2, because most GPUs have shared memory for only two stages, and two are too few
// to use the full memory bandwidth.
DSV_DEVICE void Prefetch(const LowRankProblem& problem, int first_row) {
  constexpr int kLines = kSlabPieces / 8;
  static_assert(kThreads == kSlabTileRows * kLines);
  const int row = first_row + threadIdx.x / kLines, pieces = problem.width / 8;
  const int piece = blockIdx.x * kSlabPieces + threadIdx.x % kLines * 8;
  if (row < problem.rows && piece < pieces)
    PrefetchToL2(static_cast<const uint4*>(problem.matrix) + int64_t{row} * pieces + piece);
}

// Calls use(rank_piece, column_piece, index) for each pair of values that this lane holds in a
// [rank, width] matrix. `column_piece` counts from the warp's first column.
template <typename Use>
DSV_DEVICE void ForEachPair(const LowRankProblem& problem, const Use& use) {
  const int first_piece = blockIdx.x * kSlabPieces + threadIdx.x / 32 * kWarpPieces;
#pragma unroll
  for (int j = 0; j < kRankPieces; ++j) {
#pragma unroll
    for (int piece = 0; piece < kWarpPieces; ++piece) {
      if (8 * j >= problem.rank || 8 * (first_piece + piece) >= problem.width) continue;
      use(j, piece,
          (8 * j + Lane() / 4) * (problem.width / 2) + 4 * (first_piece + piece) + QuadLane());
    }
  }
}

DSV_DEVICE void WriteProjected(const LowRankProblem& problem, int first_row, const Shared& shared) {
  float2 sum = {};
#pragma unroll
  for (const auto& of_warp : shared.projected) {
    sum.x += of_warp[threadIdx.x].x;
    sum.y += of_warp[threadIdx.x].y;
  }
  const int row = first_row + threadIdx.x % 64 / 4;
  const int column = threadIdx.x / 64 * 8 + 2 * QuadLane();
  if (row >= problem.rows || column >= problem.rank) return;
  const int64_t at = (int64_t{blockIdx.x} * problem.rows + row) * problem.rank + column;
  *reinterpret_cast<float2*>(problem.projected_terms + at) = sum;
}

__global__ void __launch_bounds__(kThreads, 1)
    LowRankKernel(const __grid_constant__ LowRankProblem problem) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = threadIdx.x / 32, stride = gridDim.y * kSlabTileRows;
  int first_row = blockIdx.y * kSlabTileRows;
  Fetch(problem, first_row, shared.stages[0]);
  Fetch(problem, first_row + stride, shared.stages[1]);

  uint32_t factor[kRankPieces][kWarpPieces] = {};
  ForEachPair(problem, [&](int j, int piece, int at) {
    factor[j][piece] = __ldg(static_cast<const uint32_t*>(problem.factor) + at);
  });

  float weighed[kRankPieces / 2][kWarpPieces][4] = {};
  for (int turn = 0; first_row < problem.rows; first_row += stride, turn ^= 1) {
    const Stage& stage = shared.stages[turn];
    Prefetch(problem, first_row + 2 * stride);
    WaitForCopyBatches<1>();
    __syncthreads();

    uint32_t weights[kRankPieces / 2][4];
#pragma unroll
    for (int j = 0; j < kRankPieces; j += 2) {
      LoadMatrices<true>(weights[j / 2],
                         stage.Weight(Lane() % 8 + Lane() / 16 * 8, j + Lane() / 8 % 2));
    }
    float projected[kRankPieces][4] = {};
#pragma unroll
    for (int piece = 0; piece < kWarpPieces; piece += 2) {
      const uint32_t from = stage.Row(Lane() % 16, warp * kWarpPieces + piece + Lane() / 16);
      uint32_t rows[4], columns[4];
      LoadMatrices(rows, from);
      LoadMatrices<true>(columns, from);
#pragma unroll
      for (int j = 0; j < kRankPieces; ++j) {
        WarpMma(projected[j], rows, &factor[j][piece]);
        WarpMma(weighed[j / 2][piece + j % 2], weights[j / 2], columns + j % 2 * 2);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kRankPieces; ++i) {
      const float* pair = projected[i / 2] + i % 2 * 2;
      shared.projected[warp][32 * i + Lane()] = {pair[0], pair[1]};
    }
    __syncthreads();
    Fetch(problem, first_row + 2 * stride, stage);
    WriteProjected(problem, first_row, shared);
  }
  WaitForCopies();

  float* sums = problem.weighed_terms + int64_t{blockIdx.y} * problem.rank * problem.width;
  ForEachPair(problem, [&](int j, int piece, int at) {
    const float* pair = weighed[j / 2][piece] + j % 2 * 2;
    reinterpret_cast<float2*>(sums)[at] = {pair[0], pair[1]};
  });
}

DSV_DEVICE float4 SumOfTerms(const float* terms, int count, int64_t quads, int64_t at) {
  float4 sum = {};
#pragma unroll 8
  for (int term = 0; term < count; ++term) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(terms) + term * quads + at);
    sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
  }
  return sum;
}

// Adds up the blocks' partial results. Each thread sums four values of one of the two results.
__global__ void __launch_bounds__(kThreads)
    LowRankSumKernel(const __grid_constant__ LowRankProblem problem, int slabs) {
  const int64_t weighed = problem.rank / 4 * problem.width;
  const int64_t projected = int64_t{problem.rank / 4} * problem.rows;
  if (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < weighed) {
    reinterpret_cast<float4*>(problem.weighed)[at] =
        SumOfTerms(problem.weighed_terms, problem.strips, weighed, at);
  } else if (at -= weighed; at < projected) {
    const float4 sum = SumOfTerms(problem.projected_terms, slabs, projected, at);
    static_cast<uint2*>(problem.projected)[at] = {PackPair(sum.x, sum.y), PackPair(sum.z, sum.w)};
  }
}

}  // namespace

cudaError_t LowRankProducts(const LowRankProblem& problem, cudaStream_t stream) {
  const int slabs = CeilDiv(problem.width, kSlabColumns);
  const cudaError_t status =
      Launch(LowRankKernel, dim3(slabs, problem.strips), kThreads, sizeof(Shared), stream, problem);
  if (status != cudaSuccess) return status;
  const int64_t quads = (int64_t{problem.rows} + problem.width) * (problem.rank / 4);
  return Launch(LowRankSumKernel, CeilDiv(quads, kThreads), kThreads, 0, stream, problem, slabs);
}

}  // namespace dsv::kernels::cuda
