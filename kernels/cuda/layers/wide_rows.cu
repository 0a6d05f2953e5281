// Kernels for GELU and for quantising to FP8. A block holds a whole row in registers, because the
// FP8 scale depends on all of the row. Meanwhile the block loads its next row.

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/layers/fp8.cuh"
#include "kernels/cuda/layers/wide_rows.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kPieces = kWideRowChannels / 8;
constexpr int kMaxThreads = kWidestRow / kWideRowChannels;

// A thread's share of a row. Outside the tensor it reads zeros and writes nothing.
struct Share {
  uint4 pieces[kPieces];

  static DSV_DEVICE int Column(int piece) { return piece * blockDim.x + threadIdx.x; }
  static DSV_DEVICE bool Valid(const WideRows& shape, int piece) {
    return Column(piece) < shape.width / 8;
  }
  static DSV_DEVICE int64_t At(const WideRows& shape, int64_t row, int piece) {
    return row * (shape.width / 8) + Column(piece);
  }

  static DSV_DEVICE Share Read(const WideRows& shape, const void* from, int64_t row) {
    Share share = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (row < shape.rows && Valid(shape, i))
        share.pieces[i] = static_cast<const uint4*>(from)[At(shape, row, i)];
    }
    return share;
  }

  DSV_DEVICE void Write(const WideRows& shape, void* to, int64_t row) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (Valid(shape, i)) static_cast<uint4*>(to)[At(shape, row, i)] = pieces[i];
    }
  }

  DSV_DEVICE void Set(int piece, const float (&values)[8]) {
    uint32_t words[4];
    Pack(values, words);
    pieces[piece] = {words[0], words[1], words[2], words[3]};
  }

  // The whole block must call this. `turn` alternates between two buffers, which saves a barrier.
  DSV_DEVICE void WriteFp8(const WideRows& shape, int64_t row, int& turn) const {
    __shared__ float by_warp[2][kMaxThreads / 32];
    float range = kLeastRange;
#pragma unroll
    for (const uint4& piece : pieces) range = RangeWith(piece, range);
    range = WarpRange(range);
    if (Lane() == 0) by_warp[turn][threadIdx.x / 32] = range;
    __syncthreads();
    range = WarpRange(Lane() < blockDim.x / 32 ? by_warp[turn][Lane()] : 0);
    turn ^= 1;

    if (threadIdx.x == 0) shape.scales[row] = Fp8Scale(range);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (Valid(shape, i))
        static_cast<uint2*>(shape.fp8)[At(shape, row, i)] = ToFp8(pieces[i], range);
    }
  }
};

// In its tanh form, gelu(x) = x sigmoid(x (kLinear + kCubic x^2)).
constexpr float kLinear = 1.5957691216f;
constexpr float kCubic = kLinear * 0.044715f;

DSV_DEVICE float GeluGate(float x) {
  return __fdividef(1, 1 + Exp2(x * fmaf(-kLog2E * kCubic, x * x, -kLog2E * kLinear)));
}

template <bool kGelu>
__global__ void __launch_bounds__(kMaxThreads)
    QuantizeKernel(const __grid_constant__ WideRows shape, const void* rows) {
  Share next = Share::Read(shape, rows, blockIdx.x);
  int turn = 0;
  for (int64_t row = blockIdx.x; row < shape.rows; row += gridDim.x) {
    Share share = next;
    next = Share::Read(shape, rows, row + gridDim.x);
#pragma unroll
    for (int i = 0; kGelu && i < kPieces; ++i) {
      float values[8];
      Unpack(share.pieces[i], values);
      for (float& x : values) x *= GeluGate(x);
      share.Set(i, values);
    }
    share.WriteFp8(shape, row, turn);
  }
}

template <bool kOnlyFp8>
__global__ void __launch_bounds__(kMaxThreads)
    GeluBackwardKernel(const __grid_constant__ WideRows shape,
                       const __grid_constant__ WideRows of_activated, void* hiddens,
                       void* gradients, float* column_sums) {
  float sums[kPieces][8] = {};
  int turn = 0;
  Share hidden = Share::Read(shape, hiddens, blockIdx.x);
  Share upstream = Share::Read(shape, gradients, blockIdx.x);
  for (int64_t row = blockIdx.x; row < shape.rows; row += gridDim.x) {
    Share activated, gradient;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float xs[8], slopes[8];
      Unpack(hidden.pieces[i], xs);
      Unpack(upstream.pieces[i], slopes);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float x = xs[j], gate = GeluGate(x);
        xs[j] = x * gate;
        slopes[j] *= fmaf(xs[j] * (1 - gate), fmaf(3 * kCubic, x * x, kLinear), gate);
        sums[i][j] += slopes[j];
      }
      activated.Set(i, xs);
      gradient.Set(i, slopes);
    }
    if constexpr (!kOnlyFp8) {
      activated.Write(shape, hiddens, row);
      gradient.Write(shape, gradients, row);
    }
    hidden = Share::Read(shape, hiddens, row + gridDim.x);
    upstream = Share::Read(shape, gradients, row + gridDim.x);
    if (shape.fp8 != nullptr) gradient.WriteFp8(shape, row, turn);
    if constexpr (kOnlyFp8) activated.WriteFp8(of_activated, row, turn);
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (!Share::Valid(shape, i)) continue;
    float4* to = reinterpret_cast<float4*>(column_sums) + 2 * Share::At(shape, blockIdx.x, i);
    to[0] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    to[1] = {sums[i][4], sums[i][5], sums[i][6], sums[i][7]};
  }
}

int Threads(const WideRows& shape) { return CeilDiv(shape.width, 32 * kWideRowChannels) * 32; }

}  // namespace

cudaError_t QuantizeRows(const WideRows& shape, const void* rows, bool after_gelu,
                         cudaStream_t stream) {
  return Launch(after_gelu ? QuantizeKernel<true> : QuantizeKernel<false>, shape.blocks,
                Threads(shape), 0, stream, shape, rows);
}

cudaError_t GeluBackward(const WideRows& shape, const WideRows& activated, void* hidden,
                         void* gradient, float* column_sums, cudaStream_t stream) {
  return Launch(activated.fp8 != nullptr ? GeluBackwardKernel<true> : GeluBackwardKernel<false>,
                shape.blocks, Threads(shape), 0, stream, shape, activated, hidden, gradient,
                column_sums);
}

}  // namespace dsv::kernels::cuda
