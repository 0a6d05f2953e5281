// Kernels that make one pass over a matrix. A thread reads pieces of 8 adjacent values in a row.

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/layers/matrix_ops.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

using Piece = float[8];

constexpr int kRowThreads = 128;
constexpr int kSumThreads = kSummedRows * kSummedColumns / 8;
constexpr int kSquare = 64;

DSV_DEVICE void Load(const __nv_bfloat16* from, Piece& values) {
  Unpack(*reinterpret_cast<const uint4*>(from), values);
}

DSV_DEVICE void Load(const float* from, Piece& values) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(from + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

DSV_DEVICE void Store(__nv_bfloat16* to, const Piece& values) {
  uint32_t words[4];
  Pack(values, words);
  *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

DSV_DEVICE void Store(float* to, const Piece& values) {
  reinterpret_cast<float4*>(to)[0] = {values[0], values[1], values[2], values[3]};
  reinterpret_cast<float4*>(to)[1] = {values[4], values[5], values[6], values[7]};
}

template <typename Value>
__global__ void __launch_bounds__(kSumThreads)
    ColumnSumsKernel(MatrixShape shape, const void* matrices, float* sums) {
  __shared__ __align__(16) float partial[kSummedRows][kSummedColumns];
  const int first = blockIdx.x * kSummedColumns;
  const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
  Piece sum = {};
  if (first + own_column < shape.width) {
    const Value* columns = static_cast<const Value*>(matrices) +
                           int64_t{blockIdx.z} * shape.rows * shape.width + first + own_column;
#pragma unroll 4
    for (int row = blockIdx.y * kSummedRows + own_row; row < shape.rows;
         row += gridDim.y * kSummedRows) {
      Piece values;
      Load(columns + static_cast<int64_t>(row) * shape.width, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += values[i];
    }
  }
  Store(&partial[own_row][own_column], sum);
  __syncthreads();
  if (threadIdx.x >= kSummedColumns || first + threadIdx.x >= shape.width) return;
  float total = 0;
#pragma unroll 16
  for (int row = 0; row < kSummedRows; ++row) total += partial[row][threadIdx.x];
  sums[(int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * shape.width + first + threadIdx.x] = total;
}

__global__ void __launch_bounds__(kSquare* kSquare / 8)
    TransposeKernel(MatrixShape shape, const __nv_bfloat16* matrix, __nv_bfloat16* result) {
  __shared__ float square[kSquare][kSquare + 1];
  const int line = threadIdx.x / 8, along = threadIdx.x % 8 * 8;
  const int64_t row = blockIdx.y * kSquare, column = blockIdx.x * kSquare;
  Piece values;
  if (row + line < shape.rows && column + along < shape.width) {
    Load(matrix + (row + line) * shape.width + column + along, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) square[along + i][line] = values[i];
  }
  __syncthreads();
  if (column + line < shape.width && row + along < shape.rows) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = square[line][along + i];
    Store(result + (column + line) * shape.rows + row + along, values);
  }
}

// Calls use(at) with the index of each of this thread's pieces, in the block's row.
template <typename Use>
DSV_DEVICE void ForEachPiece(MatrixShape shape, const Use& use) {
#pragma unroll 4
  for (int column = 8 * threadIdx.x; column < shape.width; column += 8 * kRowThreads)
    use(int64_t{blockIdx.x} * shape.width + column);
}

__global__ void GatedWeightKernel(MatrixShape shape, const __nv_bfloat16* __restrict__ weight,
                                  const float* gates, __nv_bfloat16* __restrict__ result) {
  const float gate = gates[blockIdx.x];
  ForEachPiece(shape, [&](int64_t at) {
    Piece values;
    Load(weight + at, values);
    for (float& value : values) value *= gate;
    Store(result + at, values);
  });
}

__global__ void GatedWeightBackwardKernel(MatrixShape shape, const float* __restrict__ upstream,
                                          const __nv_bfloat16* __restrict__ weight,
                                          const float* gates, float* __restrict__ weight_gradient,
                                          float* gate_gradient) {
  __shared__ float by_warp[kRowThreads / 32];
  const float gate = gates[blockIdx.x];
  float sum = 0;
  ForEachPiece(shape, [&](int64_t at) {
    Piece of_gated, weights, of_weights;
    Load(upstream + at, of_gated);
    Load(weight + at, weights);
    Load(weight_gradient + at, of_weights);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum = fmaf(of_gated[i], weights[i], sum);
      of_weights[i] = fmaf(of_gated[i], gate, of_weights[i]);
    }
    Store(weight_gradient + at, of_weights);
  });
  for (int lanes = 1; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  if (Lane() == 0) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kRowThreads / 32; ++warp) sum += by_warp[warp];
  gate_gradient[blockIdx.x] = sum;
}

const __nv_bfloat16* Narrow(const void* values) {
  return static_cast<const __nv_bfloat16*>(values);
}
__nv_bfloat16* Narrow(void* values) { return static_cast<__nv_bfloat16*>(values); }

}  // namespace

cudaError_t ColumnSums(int batch, MatrixShape shape, const void* matrices, bool fp32, int strips,
                       float* sums, cudaStream_t stream) {
  return Launch(fp32 ? ColumnSumsKernel<float> : ColumnSumsKernel<__nv_bfloat16>,
                dim3(CeilDiv(shape.width, kSummedColumns), strips, batch), kSumThreads, 0, stream,
                shape, matrices, sums);
}

cudaError_t Transpose(MatrixShape shape, const void* matrix, void* result, cudaStream_t stream) {
  return Launch(TransposeKernel, dim3(CeilDiv(shape.width, kSquare), CeilDiv(shape.rows, kSquare)),
                kSquare * kSquare / 8, 0, stream, shape, Narrow(matrix), Narrow(result));
}

cudaError_t GatedWeight(MatrixShape shape, const void* weight, const float* gate, void* result,
                        cudaStream_t stream) {
  return Launch(GatedWeightKernel, shape.rows, kRowThreads, 0, stream, shape, Narrow(weight), gate,
                Narrow(result));
}

cudaError_t GatedWeightBackward(MatrixShape shape, const float* upstream, const void* weight,
                                const float* gate, float* weight_gradient, float* gate_gradient,
                                cudaStream_t stream) {
  return Launch(GatedWeightBackwardKernel, shape.rows, kRowThreads, 0, stream, shape, upstream,
                Narrow(weight), gate, weight_gradient, gate_gradient);
}

}  // namespace dsv::kernels::cuda
