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

at::Tensor ProductSum(const at::Tensor& addend, const Factor& left, const Factor& right,
                      const at::Tensor& bias, float scale) {
  // bf16 holds every FP8 value exactly, so the scales are applied after the product.
  const bool in_fp8 = left.scales.defined();
  const at::ScalarType type = in_fp8 ? at::kBFloat16 : left.values.scalar_type();
  at::Tensor sum = at::empty({left.values.size(0), right.values.size(0)},
                             left.values.options().dtype(AccumulateType(left.values)));
  if (sum.numel() == 0) return sum;
  MultiplyInto(sum, left.values.to(type), right.values.to(type).t(), /*keep=*/0);
  if (in_fp8) sum.mul_(left.scales).mul_(right.scales.t());
  if (scale != 1) sum.mul_(scale);
  if (bias.defined()) sum.add_(bias);
  return addend.defined() ? sum.add_(addend) : sum;
}

}  // namespace dsv::kernels::twins
