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

Fp8Rows TransposeToFp8(const at::Tensor& matrix, const at::Tensor& factors) {
  // This pads the values as bytes, which ATen supports on every device. FP8's zero is the byte 0.
  const auto transposed = [](const at::Tensor& values) {
    const int64_t padding = -values.size(0) & (kFp8Unit - 1);
    return at::constant_pad_nd(values.view(at::kByte).t(), {0, padding})
        .contiguous()
        .view(values.scalar_type());
  };
  if (!factors.defined()) return {transposed(matrix), {}};
  const at::Tensor wide = matrix.to(at::kFloat) * factors;
  const at::Tensor ranges = wide.abs().amax(0).clamp_min(kLeastRange);
  const at::Tensor scales = (ranges / kLargestFp8).log2().ceil().exp2();
  return {transposed((wide / scales).to(at::kFloat8_e4m3fn)), scales.unsqueeze(1)};
}

GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient,
                          GeluResults results) {
  const at::Tensor of_hidden = at::gelu_backward(gradient, hidden, "tanh");
  const at::Tensor activated = at::gelu(hidden, "tanh");
  GeluGradient found;
  found.column_sums = of_hidden.sum(0, false, AccumulateType(gradient));
  if (results != GeluResults::kInPlace) found.fp8 = twins::QuantizeRows(of_hidden);
  if (results == GeluResults::kOnlyFp8) {
    found.activated = twins::QuantizeRows(activated);
  } else {
    gradient.copy_(of_hidden);
    hidden.copy_(activated);
  }
  return found;
}

}  // namespace dsv::kernels::twins
