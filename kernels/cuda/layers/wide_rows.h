// The arguments of the kernels behind kernels/fp8.h and kernels/gelu.h. Tensors are dense
// [rows, width], in bf16 unless they say otherwise.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace dsv::kernels::cuda {

// A block handles a whole row, and each thread handles this many channels.
inline constexpr int kWideRowChannels = 16;
inline constexpr int kWidestRow = 1024 * kWideRowChannels;

struct WideRows {
  int64_t rows;
  int width;  // A multiple of 8.
  int blocks;
  void* fp8;  // Null if it is not wanted.
  float* scales;
};

cudaError_t QuantizeRows(const WideRows& shape, const void* rows, bool after_gelu,
                         cudaStream_t stream);
// Each block writes its own row of `column_sums`, [blocks, width], so the sums are deterministic.
// If `activated` has an FP8 tensor, gelu(hidden) goes there, and neither input is overwritten.
cudaError_t GeluBackward(const WideRows& shape, const WideRows& activated, void* hidden,
                         void* gradient, float* column_sums, cudaStream_t stream);

struct Fp8Transpose {
  int64_t rows;
  int64_t padded_rows;  // A multiple of 16. The result is zero beyond `rows`.
  int width;            // A multiple of 8.
  // With `factors`, [rows], the matrix is bf16: each row is multiplied by its factor, and each
  // column is rounded to FP8. Without them it is FP8 already, and `scales` is null too.
  const void* matrix;
  const float* factors;
  void* result;   // FP8 [width, padded_rows]
  float* scales;  // [width], which must start as zeros. Each becomes a power of two.
};

cudaError_t TransposeToFp8(const Fp8Transpose& job, cudaStream_t stream);

}  // namespace dsv::kernels::cuda
