// The arguments of the kernels behind kernels/fp8.h and kernels/gelu.h. Tensors are dense
// [rows, width], in bf16 unless they say otherwise.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace dsv::kernels::cuda {

// A block takes a whole row, and a thread this many of its channels.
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
// Each block writes its own row of `column_sums`, [blocks, width], which keeps them repeatable.
cudaError_t GeluBackward(const WideRows& shape, void* hidden, void* gradient, float* column_sums,
                         cudaStream_t stream);

}  // namespace dsv::kernels::cuda
