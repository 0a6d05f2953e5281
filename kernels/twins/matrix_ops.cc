#include <ATen/ATen.h>

#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {

at::Tensor ColumnSums(const at::Tensor& matrices) {
  return matrices.sum(1, false, AccumulateType(matrices));
}

at::Tensor GatedWeight(const at::Tensor& weight, const at::Tensor& gate) {
  at::Tensor result = at::empty_like(weight);
  return at::mul_out(result, gate.unsqueeze(1), weight);
}

at::Tensor GatedWeightBackward(const at::Tensor& upstream, const at::Tensor& weight,
                               const at::Tensor& gate, const at::Tensor& weight_gradient) {
  weight_gradient.addcmul_(upstream, gate.unsqueeze(1));
  return (upstream * weight).sum(1);
}

LowRankResult LowRankProducts(const at::Tensor& matrix, const at::Tensor& factor,
                              const at::Tensor& weights) {
  const at::Tensor weighed =
      at::empty(factor.sizes(), matrix.options().dtype(AccumulateType(matrix)));
  MultiplyInto(weighed, weights.t(), matrix, /*keep=*/0);
  return {matrix.mm(factor.t()), weighed};
}

}  // namespace dsv::kernels::twins
