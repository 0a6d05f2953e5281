#include "kernels/matrix_ops.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

void CheckGatedWeight(const char* operation, const at::Tensor& weight, const at::Tensor& gate) {
  TORCH_CHECK(weight.dim() == 2, operation, ": weight is ", weight.sizes(), "; expected a matrix");
  CheckTensor(operation, "gate", gate, {weight.size(0)}, AccumulateType(weight), weight.device());
}

}  // namespace

at::Tensor ColumnSums(const at::Tensor& matrices) {
  TORCH_CHECK(matrices.dim() == 3, "column_sums: matrices is ", matrices.sizes(),
              "; expected [batch, rows, width]");
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeMatrix(matrices)) return bindings::ColumnSums(matrices);
  }
  return twins::ColumnSums(matrices);
}

at::Tensor Transposed(const at::Tensor& matrix) {
  TORCH_CHECK(matrix.dim() == 2, "transposed: matrix is ", matrix.sizes(), "; expected a matrix");
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeMatrix(matrix) && matrix.size(0) % 8 == 0)
      return bindings::Transposed(matrix);
  }
  return matrix.t().clone(at::MemoryFormat::Contiguous);
}

at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate) {
  CheckGatedWeight("gated_weight", weight, gate);
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeMatrix(weight)) return bindings::GatedWeight(weight, gate.contiguous());
  }
  return twins::GatedWeight(weight, gate);
}

at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient) {
  constexpr const char* kName = "gated_weight_backward_";
  CheckGatedWeight(kName, weight, gate);
  CheckTensor(kName, "upstream", upstream, weight.sym_sizes(), gate.scalar_type(), gate.device());
  CheckTensor(kName, "weight_gradient", weight_gradient, weight.sym_sizes(), gate.scalar_type(),
              gate.device());
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeMatrix(weight) && IsDense(upstream) && IsDense(weight_gradient)) {
      return bindings::GatedWeightBackward(upstream, weight, gate.contiguous(), weight_gradient);
    }
  }
  return twins::GatedWeightBackward(upstream, weight, gate, weight_gradient);
}

void MultiplyInto(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, double keep) {
  if (sum.is_cuda() && left.scalar_type() != sum.scalar_type() && left.size(1) > 0) {
    at::addmm_out(sum, sum, left, right, sum.scalar_type(), keep);
  } else {
    sum.addmm_(left.to(sum.scalar_type()), right.to(sum.scalar_type()), keep);
  }
}

LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights) {
  constexpr const char* kName = "low_rank_products";
  TORCH_CHECK(matrix.dim() == 2 && factor.dim() == 2, kName, ": matrix is ", matrix.sizes(),
              " and factor ", factor.sizes(), "; expected matrices");
  const int64_t rank = factor.size(0);
  CheckTensor(kName, "factor", factor, {rank, matrix.size(1)}, matrix.scalar_type(),
              matrix.device());
  CheckTensor(kName, "weights", weights, {matrix.size(0), rank}, matrix.scalar_type(),
              matrix.device());
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeMatrix(matrix) && bindings::CanTakeRank(rank))
      return bindings::LowRankProducts(matrix, Dense(factor), Dense(weights));
  }
  return twins::LowRankProducts(matrix, factor, weights);
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def(
      "low_rank_products(Tensor matrix, Tensor factor, Tensor weights) -> (Tensor projected, "
      "Tensor weighed)",
      [](const at::Tensor& matrix, const at::Tensor& factor, const at::Tensor& weights) {
        const LowRankResult result = LowRankProducts(matrix, factor, weights);
        return std::tuple(result.projected, result.weighed);
      });
  library.def("column_sums(Tensor matrices) -> Tensor", ColumnSums);
  library.def("transposed(Tensor matrix) -> Tensor", Transposed);
  library.def("gated_weight(Tensor weight, Tensor gate) -> Tensor", GatedWeight);
  library.def(
      "gated_weight_backward_(Tensor upstream, Tensor weight, Tensor gate, "
      "Tensor(a!) weight_gradient) -> Tensor",
      GatedWeightBackward);
}

}  // namespace dsv::kernels
