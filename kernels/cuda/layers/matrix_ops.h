// The arguments of the kernels for kernels/matrix_ops.h. Matrices are contiguous and 16-byte
// aligned. A void pointer points to bf16.

#pragma once

#include <cuda_runtime_api.h>

namespace dsv::kernels::cuda {

struct MatrixShape {
  int rows;
  int width;  // A multiple of 8.
};

// A block sums kSummedColumns columns, over every `strips`-th set of kSummedRows rows.
inline constexpr int kSummedColumns = 64;
inline constexpr int kSummedRows = 64;

// Sums bf16 or fp32 matrices, [batch, rows, width], into partial `sums`, [batch, strips, width].
cudaError_t ColumnSums(int batch, MatrixShape shape, const void* matrices, bool fp32, int strips,
                       float* sums, cudaStream_t stream);
// The number of rows must be a multiple of 8, like the width.
cudaError_t Transpose(MatrixShape shape, const void* matrix, void* result, cudaStream_t stream);

cudaError_t GatedWeight(MatrixShape shape, const void* weight, const float* gate, void* result,
                        cudaStream_t stream);
cudaError_t GatedWeightBackward(MatrixShape shape, const float* upstream, const void* weight,
                                const float* gate, float* weight_gradient, float* gate_gradient,
                                cudaStream_t stream);

}  // namespace dsv::kernels::cuda
