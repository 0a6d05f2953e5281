// The arguments of the kernels behind kernels/matrix_ops.h. Matrices are dense and start at a
// multiple of 16 bytes. They are bf16 where they have no type.

#pragma once

#include <cuda_runtime_api.h>

namespace dsv::kernels::cuda {

struct MatrixShape {
  int rows;
  int width;  // A multiple of 8.
};

// A block sums kSummedColumns columns, over every `strips`th run of kSummedRows rows.
inline constexpr int kSummedColumns = 64;
inline constexpr int kSummedRows = 64;

// [batch, rows, width], bf16 or fp32, to `sums`, [batch, strips, width].
cudaError_t ColumnSums(int batch, MatrixShape shape, const void* matrices, bool fp32, int strips,
                       float* sums, cudaStream_t stream);
// The rows must be a multiple of 8 too.
cudaError_t Transpose(MatrixShape shape, const void* matrix, void* result, cudaStream_t stream);

cudaError_t GatedWeight(MatrixShape shape, const void* weight, const float* gate, void* result,
                        cudaStream_t stream);
cudaError_t GatedWeightBackward(MatrixShape shape, const float* upstream, const void* weight,
                                const float* gate, float* weight_gradient, float* gate_gradient,
                                cudaStream_t stream);

}  // namespace dsv::kernels::cuda
