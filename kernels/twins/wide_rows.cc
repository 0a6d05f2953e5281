#include <ATen/ATen.h>

#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {

Fp8Rows QuantizeRows(const at::Tensor& rows) {
  const at::Tensor wide = rows.to(at::kFloat);
  const at::Tensor scales = wide.abs().amax(1, true).clamp_min(kLeastRange) / kLargestFp8;
  return {(wide / scales).to(at::kFloat8_e4m3fn).contiguous(), scales};
}

at::Tensor Fp8Product(const Fp8Rows& left, const Fp8Rows& right, const at::Tensor& bias) {
  return twins::ProductSum({}, {left.values, left.scales}, {right.values, right.scales}, bias, 1)
      .to(at::kBFloat16);
}

GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient, bool fp8) {
  gradient.copy_(at::gelu_backward(gradient, hidden, "tanh"));
  hidden.copy_(at::gelu(hidden, "tanh"));
  return {gradient.sum(0, false, AccumulateType(gradient)),
          fp8 ? twins::QuantizeRows(gradient) : Fp8Rows()};
}

}  // namespace dsv::kernels::twins
