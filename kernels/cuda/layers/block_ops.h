// The fused block kernels' arguments; kernels/block_ops.h says what they compute. Activations are
// dense bf16 [batch, tokens, width], and all else is dense fp32.

#pragma once

#include <cuda_runtime_api.h>

namespace dsv::kernels::cuda {

// A thread takes this many channels, and a block a whole row.
inline constexpr int kChannelsPerThread = 8;
inline constexpr int kMaxWidth = 1024 * kChannelsPerThread;
inline constexpr int kWidestRotation = 1024;

struct Activations {
  int batch, tokens, width;
  // Blocks for each element of the batch. Each writes its own row of the sums over tokens,
  // [batch, strips, width], which keeps them free of atomics and so repeatable.
  int strips;
};

// Layer norm if it has a shift, and RMS norm with an optional rotation if not.
struct Norm {
  Activations shape;
  const void* x;
  const float* gain;      // [batch, width] for layer norm, [width] for RMS norm.
  const float* rotation;  // [tokens, head_dim / 2, 2]
  int head_dim;           // 0 without a rotation.
  float* moments;  // [batch, tokens, 2]: the mean, and one over the deviation. Forward writes it.
};

struct NormResult {
  void* values;
  void* fp8;      // The same in e4m3, which only layer norm gives. Null if it is not wanted.
  float* scales;  // [batch, tokens]
};

cudaError_t NormForward(const Norm& norm, const float* shift, float epsilon,
                        const NormResult& result, cudaStream_t stream);
// `addend`, which only layer norm may have, is added to x's gradient.
cudaError_t NormBackward(const Norm& norm, const void* upstream, const void* addend,
                         void* x_gradient, float* gain_sums, float* shift_sums,
                         cudaStream_t stream);

cudaError_t GateForward(const Activations& shape, const void* x, const void* branch,
                        const float* gate, void* result, cudaStream_t stream);
cudaError_t GateBackward(const Activations& shape, const void* upstream, const void* branch,
                         const float* gate, void* branch_gradient, float* gate_sums,
                         cudaStream_t stream);

}  // namespace dsv::kernels::cuda
