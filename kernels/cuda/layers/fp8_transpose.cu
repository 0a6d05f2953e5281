// Transposes a matrix into FP8, because Hopper's FP8 products need the summed dimension to be
// contiguous, and a weight's gradient sums over tokens.
//
// A block takes a tile of 128 x 128 elements, and a thread a square of 8 x 8 in it. The thread
// transposes its square in registers. The squares then change places through 16 KiB of shared
// memory, so that half a warp reads, and later writes, 128 neighbouring elements.

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/layers/fp8.cuh"
#include "kernels/cuda/layers/wide_rows.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kTile = 128;
constexpr int kSquares = kTile / 8;
constexpr int kThreads = kSquares * kSquares;

DSV_DEVICE int Across() { return threadIdx.x % kSquares; }
DSV_DEVICE int Down() { return threadIdx.x / kSquares; }
DSV_DEVICE int FirstColumn() { return blockIdx.x * kTile + 8 * Across(); }
DSV_DEVICE int64_t FirstRow() { return int64_t{blockIdx.y} * kTile + 8 * Down(); }

// Reads this thread's square. A Piece is 8 neighbours in a row, and is zero outside the matrix.
template <typename Piece>
DSV_DEVICE void ReadSquare(const Fp8Transpose& job, Piece (&square)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int64_t row = FirstRow() + i;
    square[i] = {};
    if (row < job.rows && FirstColumn() < job.width)
      square[i] = static_cast<const Piece*>(job.matrix)[(row * job.width + FirstColumn()) / 8];
  }
}

// Unpacks row `i` of this thread's bf16 square, times that row's factor.
DSV_DEVICE void Weigh(const Fp8Transpose& job, const uint4& piece, int i, float (&values)[8]) {
  const float factor = FirstRow() + i < job.rows ? job.factors[FirstRow() + i] : 0;
  Unpack(piece, values);
  for (float& value : values) value *= factor;
}

__global__ void __launch_bounds__(kThreads) RangesKernel(const __grid_constant__ Fp8Transpose job) {
  __shared__ float by_square[kSquares][kTile];
  uint4 square[8];
  ReadSquare(job, square);
  float ranges[8] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float values[8];
    Weigh(job, square[i], i, values);
#pragma unroll
    for (int j = 0; j < 8; ++j) ranges[j] = fmaxf(ranges[j], fabsf(values[j]));
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) by_square[Down()][8 * Across() + j] = ranges[j];
  __syncthreads();
  const int column = blockIdx.x * kTile + threadIdx.x;
  if (threadIdx.x >= kTile || column >= job.width) return;
  float range = kLeastRange;
#pragma unroll
  for (const auto& line : by_square) range = fmaxf(range, line[threadIdx.x]);
  // Positive floats sort like their bit patterns, and an atomic maximum is deterministic. Adding a
  // full mantissa and then clearing the mantissa rounds up to a power of two.
  constexpr uint32_t kMantissa = (1 << 23) - 1;
  atomicMax(reinterpret_cast<uint32_t*>(job.scales) + column,
            (__float_as_uint(Fp8Scale(range)) + kMantissa) & ~kMantissa);
}

DSV_DEVICE void QuantizeSquare(const Fp8Transpose& job, uint2 (&result)[8]) {
  uint4 square[8];
  ReadSquare(job, square);
  float inverses[8];
#pragma unroll
  for (int j = 0; j < 8; ++j)
    inverses[j] = FirstColumn() < job.width ? __frcp_rn(job.scales[FirstColumn() + j]) : 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float values[8];
    Weigh(job, square[i], i, values);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] *= inverses[j];
    result[i] = {__nv_fp8x4_e4m3(float4{values[0], values[1], values[2], values[3]}).__x,
                 __nv_fp8x4_e4m3(float4{values[4], values[5], values[6], values[7]}).__x};
  }
}

// Returns byte `byte` of each of the four words, in their order.
DSV_DEVICE uint32_t ByteOfEach(int byte, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t pairs = byte < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs),
                     byte % 2 == 0 ? 0x5410 : 0x7632);
}

template <bool kQuantize>
__global__ void __launch_bounds__(kThreads)
    TransposeKernel(const __grid_constant__ Fp8Transpose job) {
  // This holds the transposed tile. The XOR below spreads a half-warp's pieces over all banks.
  __shared__ uint2 tile[kTile][kSquares];
  uint2 square[8];
  if constexpr (kQuantize) {
    QuantizeSquare(job, square);
  } else {
    ReadSquare(job, square);
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const auto word = [&](int i) { return j < 4 ? square[i].x : square[i].y; };
    tile[8 * Across() + j][Down() ^ Across()] = {
        ByteOfEach(j % 4, word(0), word(1), word(2), word(3)),
        ByteOfEach(j % 4, word(4), word(5), word(6), word(7))};
  }
  __syncthreads();
  const int64_t row = int64_t{blockIdx.y} * kTile + 8 * Across();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int line = i * kSquares + Down(), column = blockIdx.x * kTile + line;
    if (column < job.width && row < job.padded_rows) {
      static_cast<uint2*>(job.result)[(column * job.padded_rows + row) / 8] =
          tile[line][Across() ^ (line / 8)];
    }
  }
}

}  // namespace

cudaError_t TransposeToFp8(const Fp8Transpose& job, cudaStream_t stream) {
  const dim3 tiles(CeilDiv(job.width, kTile), CeilDiv(job.padded_rows, kTile));
  if (job.factors == nullptr)
    return Launch(TransposeKernel<false>, tiles, kThreads, 0, stream, job);
  const cudaError_t status = Launch(RangesKernel, tiles, kThreads, 0, stream, job);
  if (status != cudaSuccess) return status;
  return Launch(TransposeKernel<true>, tiles, kThreads, 0, stream, job);
}

}  // namespace dsv::kernels::cuda
