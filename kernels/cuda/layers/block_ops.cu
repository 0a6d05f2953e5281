// The fused norms and gates. Each thread owns a few channels, so per-channel parameters and their
// gradients stay in registers. A block processes several tokens at once, to hide latency.

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/layers/block_ops.h"
#include "kernels/cuda/layers/fp8.cuh"

namespace dsv::kernels::cuda {
namespace {

constexpr int kMaxThreads = kMaxWidth / kChannelsPerThread;
constexpr int kMostRows = 4;

using Channels = float[kChannelsPerThread];

DSV_DEVICE void LoadFloats(const float* from, Channels& values) {
#pragma unroll
  for (int i = 0; i < kChannelsPerThread; i += 4) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(from + i));
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

// This thread's channels in one batch element. Out of bounds, it reads zeros and writes nothing.
struct Column {
  const Activations& shape;

  DSV_DEVICE int Channel() const { return threadIdx.x * kChannelsPerThread; }
  DSV_DEVICE bool Valid(int token = 0) const {
    return Channel() < shape.width && token < shape.tokens;
  }
  DSV_DEVICE int64_t Row(int token) const { return int64_t{blockIdx.y} * shape.tokens + token; }
  DSV_DEVICE int64_t Piece(int token) const {
    return Row(token) * (shape.width / kChannelsPerThread) + threadIdx.x;
  }

  DSV_DEVICE uint4 Read(const void* from, int token) const {
    return Valid(token) ? __ldg(static_cast<const uint4*>(from) + Piece(token)) : uint4{};
  }
  DSV_DEVICE void Prefetch(const void* from, int token) const {
    if (Valid(token)) PrefetchToL2(static_cast<const uint4*>(from) + Piece(token));
  }
  // Stores the values as bf16, and returns the stored bits.
  DSV_DEVICE uint4 Write(void* to, int token, const Channels& values) const {
    uint32_t words[4];
    Pack(values, words);
    const uint4 piece = {words[0], words[1], words[2], words[3]};
    if (Valid(token)) static_cast<uint4*>(to)[Piece(token)] = piece;
    return piece;
  }
  DSV_DEVICE void ReadParameter(const float* from, bool per_batch, Channels& values) const {
    for (float& value : values) value = 0;
    if (Valid()) LoadFloats(from + (per_batch ? blockIdx.y * shape.width : 0) + Channel(), values);
  }
  DSV_DEVICE void WriteSums(float* to, const Channels& sums) const {
    if (!Valid()) return;
    auto* row = reinterpret_cast<float4*>(
        to + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * shape.width + Channel());
    row[0] = {sums[0], sums[1], sums[2], sums[3]};
    row[1] = {sums[4], sums[5], sums[6], sums[7]};
  }
};

// Replaces each value by its row's mean. `turn` alternates between two buffers, to save a barrier.
DSV_DEVICE void RowMeans(float (&values)[4], int width, int& turn) {
  __shared__ float partial[2][kMaxThreads / 32][4];
  float sum = QuadSums(values);
  for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  if (Lane() < 4) partial[turn][threadIdx.x / 32][Lane()] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = Lane() / 4; warp < blockDim.x / 32; warp += 8)
    sum += partial[turn][warp][QuadLane()];
  for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  sum /= width;
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = __shfl_sync(kAllLanes, sum, i);
  turn ^= 1;
}

// Forces the compiler to unpack again. It would otherwise keep the fp32 values and spill registers.
DSV_DEVICE void UnpackAgain(uint4& packed, Channels& values) {
  asm volatile("" : "+r"(packed.x), "+r"(packed.y), "+r"(packed.z), "+r"(packed.w));
  Unpack(packed, values);
}

// The RoPE cosines and sines of a few tokens, which all heads share. They are staged in shared
// memory, so that each row need not wait for its own load. `turn` alternates between two buffers.
template <int kRows>
struct Rotation {
  const Norm& norm;

  DSV_DEVICE float4* Buffer(int turn) const {
    extern __shared__ float4 buffers[];
    return buffers + turn * kRows * (norm.head_dim / 4);
  }

  // Starts the copies. The values are ready after WaitForCopies and a barrier.
  DSV_DEVICE void Fetch(int first, int turn) const {
    const int64_t pieces = norm.head_dim / 4, end = norm.shape.tokens * pieces;
    const auto* from = reinterpret_cast<const float4*>(norm.rotation);
    for (int i = threadIdx.x; i < kRows * pieces; i += blockDim.x) {
      const int64_t at = first * pieces + i, next = at + gridDim.x * kRows * pieces;
      Copy16OrZero(SharedAddress(Buffer(turn) + i), from + (at < end ? at : 0), at < end);
      if (next < end) PrefetchToL2(from + next);
    }
  }

  // `direction` is 1 for the rotation, or -1 for its inverse.
  DSV_DEVICE void Apply(int row, int turn, float direction, Channels& values) const {
    if (norm.rotation == nullptr) return;
    const int channel = threadIdx.x * kChannelsPerThread % norm.head_dim;
    const auto rotate = [&](float* pair, float cosine, float sine) {
      const float a = pair[0], b = pair[1];
      pair[0] = a * cosine - b * direction * sine;
      pair[1] = a * direction * sine + b * cosine;
    };
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; i += 4) {
      const float4 two = Buffer(turn)[(row * norm.head_dim + channel) / 4 + i / 4];
      rotate(values + i, two.x, two.y);
      rotate(values + i + 2, two.z, two.w);
    }
  }
};

// The whole block must call this, and must pass a barrier before calling it again.
template <int kRows>
DSV_DEVICE void WriteFp8(const Column& column, int first, const uint4 (&pieces)[kRows],
                         const NormResult& result) {
  __shared__ float by_warp[kRows][kMaxThreads / 32];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float range = WarpRange(RangeWith(pieces[row]));
    if (Lane() == 0) by_warp[row][threadIdx.x / 32] = range;
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float range = WarpRange(Lane() < blockDim.x / 32 ? by_warp[row][Lane()] : 0);
    if (!column.Valid(first + row)) continue;
    if (threadIdx.x == 0) result.scales[column.Row(first + row)] = Fp8Scale(range);
    static_cast<uint2*>(result.fp8)[column.Piece(first + row)] = ToFp8(pieces[row], range);
  }
}

template <bool kLayerNorm, bool kFp8 = false>
__global__ void __launch_bounds__(kMaxThreads)
    NormForwardKernel(const __grid_constant__ Norm norm, const float* shifts, float epsilon,
                      const __grid_constant__ NormResult result) {
  constexpr int kRows = kMostRows;
  const Column column{norm.shape};
  const Rotation<kRows> rotation{norm};
  Channels gain, shift = {}, x;
  column.ReadParameter(norm.gain, kLayerNorm, gain);
  if (kLayerNorm) column.ReadParameter(shifts, true, shift);

  int turn = 0;
  for (int first = blockIdx.x * kRows; first < norm.shape.tokens; first += gridDim.x * kRows) {
    uint4 packed[kRows];
    float means[kRows] = {}, variances[kRows] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      packed[row] = column.Read(norm.x, first + row);
      column.Prefetch(norm.x, first + row + gridDim.x * kRows);
    }
    if (!kLayerNorm) rotation.Fetch(first, turn);
    if (kLayerNorm) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Unpack(packed[row], x);
        for (const float value : x) means[row] += value;
      }
      RowMeans(means, norm.shape.width, turn);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      UnpackAgain(packed[row], x);
      for (const float value : x) variances[row] += (value - means[row]) * (value - means[row]);
      if (!column.Valid()) variances[row] = 0;
    }
    if (!kLayerNorm) WaitForCopies();
    RowMeans(variances, norm.shape.width, turn);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float factor = rsqrtf(variances[row] + epsilon);
      if (threadIdx.x == 0 && column.Valid(first + row)) {
        reinterpret_cast<float2*>(norm.moments)[column.Row(first + row)] = {means[row], factor};
      }
      UnpackAgain(packed[row], x);
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i)
        x[i] = fmaf((x[i] - means[row]) * factor, gain[i], shift[i]);
      if (!kLayerNorm) rotation.Apply(row, turn ^ 1, 1, x);
      packed[row] = column.Write(result.values, first + row, x);
    }
    if constexpr (kFp8) WriteFp8(column, first, packed, result);
  }
}

template <bool kLayerNorm>
__global__ void __launch_bounds__(kMaxThreads)
    NormBackwardKernel(const __grid_constant__ Norm norm, const void* upstream, const void* addend,
                       void* x_gradient, float* gain_sums, float* shift_sums) {
  constexpr int kRows = 2;
  const Column column{norm.shape};
  Channels gain, gain_sum = {}, shift_sum = {}, x;
  column.ReadParameter(norm.gain, kLayerNorm, gain);

  int turn = 0;
  const Rotation<kRows> rotation{norm};
  if (!kLayerNorm) {
    rotation.Fetch(blockIdx.x * kRows, turn);
    WaitForCopies();
    __syncthreads();
  }
  for (int first = blockIdx.x * kRows; first < norm.shape.tokens; first += gridDim.x * kRows) {
    uint4 packed[kRows], packed_upstream[kRows];
    float2 moments[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      packed[row] = column.Read(norm.x, first + row);
      packed_upstream[row] = column.Read(upstream, first + row);
      // Prefetching speeds up layer norm, but slows down RMS norm.
      if (kLayerNorm) {
        column.Prefetch(norm.x, first + row + gridDim.x * kRows);
        column.Prefetch(upstream, first + row + gridDim.x * kRows);
        if (addend != nullptr) column.Prefetch(addend, first + row);
      }
      moments[row] = reinterpret_cast<const float2*>(
          norm.moments)[column.Row(min(first + row, norm.shape.tokens - 1))];
    }
    if (!kLayerNorm) rotation.Fetch(first + gridDim.x * kRows, turn ^ 1);
    // Each row needs mean(g) and mean(g * n), where n is the normalised row and g is its gradient.
    float means[2 * kRows] = {};
    Channels gradient[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Unpack(packed[row], x);
      Unpack(packed_upstream[row], gradient[row]);
      if (!kLayerNorm) rotation.Apply(row, turn, -1, gradient[row]);
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) {
        const float normal = (x[i] - moments[row].x) * moments[row].y;
        gain_sum[i] += gradient[row][i] * normal;
        shift_sum[i] += gradient[row][i];
        gradient[row][i] *= gain[i];
        if (kLayerNorm) means[2 * row] += gradient[row][i];
        means[2 * row + 1] += gradient[row][i] * normal;
      }
    }
    if (!kLayerNorm) WaitForCopies();
    RowMeans(means, norm.shape.width, turn);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Channels sum = {};
      if (kLayerNorm && addend != nullptr) Unpack(column.Read(addend, first + row), sum);
      UnpackAgain(packed[row], x);
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) {
        const float normal = (x[i] - moments[row].x) * moments[row].y;
        sum[i] +=
            (gradient[row][i] - means[2 * row] - normal * means[2 * row + 1]) * moments[row].y;
      }
      column.Write(x_gradient, first + row, sum);
    }
  }
  column.WriteSums(gain_sums, gain_sum);
  if (kLayerNorm) column.WriteSums(shift_sums, shift_sum);
}

// Calls use(token, a, b) for the block's tokens.
template <typename Use>
DSV_DEVICE void ForEachToken(const Column& column, const void* a, const void* b, const Use& use) {
  constexpr int kRows = 4;
  for (int first = blockIdx.x * kRows; first < column.shape.tokens; first += gridDim.x * kRows) {
    uint4 packed[kRows][2];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      packed[row][0] = column.Read(a, first + row);
      packed[row][1] = column.Read(b, first + row);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Channels values[2];
      Unpack(packed[row][0], values[0]);
      Unpack(packed[row][1], values[1]);
      use(first + row, values[0], values[1]);
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    GateForwardKernel(const __grid_constant__ Activations shape, const void* xs,
                      const void* branches, const float* gates, void* result) {
  const Column column{shape};
  Channels gate;
  column.ReadParameter(gates, true, gate);
  ForEachToken(column, xs, branches, [&](int token, Channels& x, const Channels& branch) {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) x[i] = fmaf(gate[i], branch[i], x[i]);
    column.Write(result, token, x);
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    GateBackwardKernel(const __grid_constant__ Activations shape, const void* upstream,
                       const void* branches, const float* gates, void* branch_gradient,
                       float* gate_sums) {
  const Column column{shape};
  Channels gate, sum = {};
  column.ReadParameter(gates, true, gate);
  ForEachToken(column, upstream, branches,
               [&](int token, Channels& gradient, const Channels& branch) {
#pragma unroll
                 for (int i = 0; i < kChannelsPerThread; ++i) {
                   sum[i] = fmaf(gradient[i], branch[i], sum[i]);
                   gradient[i] *= gate[i];
                 }
                 column.Write(branch_gradient, token, gradient);
               });
  column.WriteSums(gate_sums, sum);
}

template <typename Kernel, typename... Arguments>
cudaError_t LaunchOverStrips(Kernel kernel, const Activations& shape, int head_dim,
                             cudaStream_t stream, const Arguments&... arguments) {
  const int threads = (shape.width / kChannelsPerThread + 31) / 32 * 32;
  return Launch(kernel, dim3(shape.strips, shape.batch), threads,
                2 * kMostRows * head_dim * sizeof(float), stream, arguments...);
}

}  // namespace

cudaError_t NormForward(const Norm& norm, const float* shift, float epsilon,
                        const NormResult& result, cudaStream_t stream) {
  const auto layer_norm =
      result.fp8 != nullptr ? NormForwardKernel<true, true> : NormForwardKernel<true>;
  return LaunchOverStrips(shift != nullptr ? layer_norm : NormForwardKernel<false>, norm.shape,
                          norm.head_dim, stream, norm, shift, epsilon, result);
}

cudaError_t NormBackward(const Norm& norm, const void* upstream, const void* addend,
                         void* x_gradient, float* gain_sums, float* shift_sums,
                         cudaStream_t stream) {
  return LaunchOverStrips(
      shift_sums != nullptr ? NormBackwardKernel<true> : NormBackwardKernel<false>, norm.shape,
      norm.head_dim, stream, norm, upstream, addend, x_gradient, gain_sums, shift_sums);
}

cudaError_t GateForward(const Activations& shape, const void* x, const void* branch,
                        const float* gate, void* result, cudaStream_t stream) {
  return LaunchOverStrips(GateForwardKernel, shape, /*head_dim=*/0, stream, shape, x, branch, gate,
                          result);
}

cudaError_t GateBackward(const Activations& shape, const void* upstream, const void* branch,
                         const float* gate, void* branch_gradient, float* gate_sums,
                         cudaStream_t stream) {
  return LaunchOverStrips(GateBackwardKernel, shape, /*head_dim=*/0, stream, shape, upstream,
                          branch, gate, branch_gradient, gate_sums);
}

}  // namespace dsv::kernels::cuda
