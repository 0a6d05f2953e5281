// The fused block kernels' arguments; kernels/block_ops.h says what they compute. Activations are
// contiguous bf16 [batch, tokens, width], and all other tensors are contiguous fp32.

#pragma once

#include <cuda_runtime_api.h>

namespace dsv::kernels::cuda {

// A thread handles this many channels, and a block handles whole rows.
inline constexpr int kChannelsPerThread = 8;
inline constexpr int kMaxWidth = 1024 * kChannelsPerThread;
inline constexpr int kWidestRotation = 1024;

struct Activations {
  int batch, tokens, width;
  // The number of blocks for each batch element. Each block writes its own row of the sums over
  // tokens, [batch, strips, width], so the sums need no atomics and are deterministic.
  int strips;
};

// Describes a layer norm if a shift is passed with it, or else an RMS norm with optional RoPE.
struct Norm {
  Activations shape;
  const void* x;
  const float* gain;      // [batch, width] for layer norm, [width] for RMS norm.
  const float* rotation;  // [tokens, head_dim / 2, 2]
  int head_dim;           // 0 without a rotation.
  // [batch, tokens, 2]: the mean, and 1 / standard deviation. NormForward writes it.
  float* moments;
};

struct NormResult {
  void* values;
  void* fp8;      // The result in FP8 (e4m3), for layer norm only. Null if it is not wanted.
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
