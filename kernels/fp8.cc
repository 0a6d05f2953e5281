#include "kernels/fp8.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

Fp8Rows Quantize(const at::Tensor& rows, bool after_gelu) {
  TORCH_CHECK(rows.dim() == 2 && rows.is_floating_point(), "quantize_rows: rows is ",
              rows.scalar_type(), " ", rows.sizes(), "; expected floating-point [rows, width]");
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeRows(rows)) return bindings::QuantizeRows(rows.contiguous(), after_gelu);
  }
  return twins::QuantizeRows(after_gelu ? at::gelu(rows, "tanh") : rows);
}

}  // namespace

bool HasFp8(at::Device device) {
  if constexpr (bindings::kBuilt) {
    if (device.is_cuda()) return bindings::Capability(device) >= 89;
  }
  return device.is_cpu();
}

Fp8Rows QuantizeRows(const at::Tensor& rows) { return Quantize(rows, /*after_gelu=*/false); }

Fp8Rows QuantizeGelu(const at::Tensor& rows) { return Quantize(rows, /*after_gelu=*/true); }

at::Tensor Fp8Product(const Fp8Rows& left, const Fp8Rows& right, const at::Tensor& bias) {
  if (!left.values.is_cuda() || left.values.size(0) < kFewestFp8Rows) {
    return twins::Fp8Product(left, right, bias);
  }
  // Fast accumulation adds an error of 0.3%, a tenth of what the rounding does.
  return at::_scaled_mm(left.values, right.values.t(), left.scales, right.scales.view({1, -1}),
                        IfDefined(bias), /*scale_result=*/{}, at::kBFloat16,
                        /*use_fast_accum=*/true);
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def("quantize_rows(Tensor rows, bool after_gelu=False) -> (Tensor values, Tensor scales)",
              [](const at::Tensor& rows, bool after_gelu) {
                const Fp8Rows result = Quantize(rows, after_gelu);
                return std::tuple(result.values, result.scales);
              });
  library.def(
      "fp8_product(Tensor left, Tensor right, Tensor? bias=None) -> Tensor",
      [](const at::Tensor& left, const at::Tensor& right, const std::optional<at::Tensor>& bias) {
        return Fp8Product(QuantizeRows(left), QuantizeRows(right), OrUndefined(bias));
      });
}

}  // namespace dsv::kernels
