#include "kernels/cuda/layers/matrix_ops.h"

#include <algorithm>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/cuda/layers/low_rank.h"
#include "kernels/runs.h"
#include "kernels/tensors.h"

namespace dsv::kernels::bindings {
namespace {

cuda::MatrixShape ShapeOf(const at::Tensor& matrix) {
  return {static_cast<int>(matrix.size(-2)), static_cast<int>(matrix.size(-1))};
}

at::Tensor SumInStrips(const at::Tensor& matrices, int64_t strips) {
  at::Tensor sums =
      at::empty({matrices.size(0), strips, matrices.size(2)}, matrices.options().dtype(at::kFloat));
  C10_CUDA_CHECK(cuda::ColumnSums(matrices.size(0), ShapeOf(matrices), matrices.data_ptr(),
                                  matrices.scalar_type() == at::kFloat, strips,
                                  sums.data_ptr<float>(), c10::cuda::getCurrentCUDAStream()));
  return sums;
}

}  // namespace

bool CanTakeMatrix(const at::Tensor& matrix) {
  return HasKernels(matrix) && matrix.numel() > 0 && matrix.size(-1) % 8 == 0 && IsDense(matrix);
}

at::Tensor ColumnSums(const at::Tensor& matrices) {
  const c10::cuda::CUDAGuard guard(matrices.device());
  // The rows are divided into enough strips to fill the GPU. A second pass adds up the strips'
  // sums, because atomic adds would not be deterministic.
  const int64_t blocks = matrices.size(0) * CeilDiv(matrices.size(2), cuda::kSummedColumns);
  const int64_t strips = std::min(int64_t{4} * Multiprocessors(matrices) / blocks,
                                  matrices.size(1) / (int64_t{16} * cuda::kSummedRows));
  return SumInStrips(strips > 1 ? SumInStrips(matrices, strips) : matrices, 1).squeeze(1);
}

at::Tensor Transposed(const at::Tensor& matrix) {
  const c10::cuda::CUDAGuard guard(matrix.device());
  at::Tensor result = at::empty({matrix.size(1), matrix.size(0)}, matrix.options());
  C10_CUDA_CHECK(cuda::Transpose(ShapeOf(matrix), matrix.data_ptr(), result.data_ptr(),
                                 c10::cuda::getCurrentCUDAStream()));
  return result;
}

at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate) {
  const c10::cuda::CUDAGuard guard(weight.device());
  at::Tensor result = at::empty(weight.sizes(), weight.options());
  C10_CUDA_CHECK(cuda::GatedWeight(ShapeOf(weight), weight.data_ptr(), DataOf<float>(gate),
                                   result.data_ptr(), c10::cuda::getCurrentCUDAStream()));
  return result;
}

at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient) {
  const c10::cuda::CUDAGuard guard(weight.device());
  at::Tensor of_gate = at::empty(gate.sizes(), gate.options());
  C10_CUDA_CHECK(
      cuda::GatedWeightBackward(ShapeOf(weight), DataOf<float>(upstream), weight.data_ptr(),
                                DataOf<float>(gate), weight_gradient.data_ptr<float>(),
                                of_gate.data_ptr<float>(), c10::cuda::getCurrentCUDAStream()));
  return of_gate;
}

bool CanTakeRank(int64_t rank) { return rank > 0 && rank % 8 == 0 && rank <= cuda::kMostRank; }

LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights) {
  const c10::cuda::CUDAGuard guard(matrix.device());
  const auto [rows, width] = ShapeOf(matrix);
  const int rank = factor.size(0);
  const int slabs = CeilDiv(width, cuda::kSlabColumns);
  const int strips =
      std::clamp<int>(Multiprocessors(matrix) / slabs, 1, CeilDiv(rows, cuda::kSlabTileRows));
  const at::TensorOptions sums = matrix.options().dtype(at::kFloat);
  LowRankResult result = {at::empty({rows, rank}, matrix.options()),
                          at::empty({rank, width}, sums)};
  const at::Tensor projected_terms = at::empty({slabs, rows, rank}, sums);
  const at::Tensor weighed_terms = at::empty({strips, rank, width}, sums);
  C10_CUDA_CHECK(cuda::LowRankProducts(
      {rows, width, rank, strips, matrix.data_ptr(), factor.data_ptr(), weights.data_ptr(),
       result.projected.data_ptr(), result.weighed.data_ptr<float>(),
       projected_terms.data_ptr<float>(), weighed_terms.data_ptr<float>()},
      c10::cuda::getCurrentCUDAStream()));
  return result;
}

}  // namespace dsv::kernels::bindings
