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

// Both results are [width, tokens padded with zeros to a multiple of kFp8Unit].
struct TransposedOperands {
  at::Tensor exact;  // The values of the operand that was in FP8 already.
  Fp8Rows rounded;   // The other operand, times the row scales of `exact`, rounded to FP8.
};

TransposedOperands Transpose(const Fp8Rows& quantized, const at::Tensor& other) {
  TORCH_CHECK(other.dim() == 2 && quantized.values.dim() == 2 &&
                  other.size(0) == quantized.values.size(0) && other.size(0) > 0 &&
                  other.size(1) % kFp8Unit == 0 && quantized.values.size(1) % kFp8Unit == 0,
              "fp8_weight_gradient: the operands are ", quantized.values.sizes(), " and ",
              other.sizes(),
              "; expected the same positive number of rows, and widths that are "
              "multiples of ",
              kFp8Unit);
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeRows(other)) {
      return {bindings::TransposeToFp8(Dense(quantized.values), {}).values,
              bindings::TransposeToFp8(Dense(other), Dense(quantized.scales))};
    }
  }
  return {twins::TransposeToFp8(quantized.values, {}).values,
          twins::TransposeToFp8(other, quantized.scales)};
}

// Returns left * right^T in fp32. The sum is too long for the less precise fast accumulation mode.
at::Tensor LongProduct(const at::Tensor& left, const at::Tensor& right) {
  if (!left.is_cuda()) return left.to(at::kFloat).mm(right.to(at::kFloat).t());
  const at::Tensor one = at::ones({}, left.options().dtype(at::kFloat));
  return at::_scaled_mm(left, right.t(), one, one, /*bias=*/{}, /*scale_result=*/{}, at::kFloat,
                        /*use_fast_accum=*/false);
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
  // Fast accumulation adds an error of 0.3%, a tenth of the error from rounding to FP8.
  return at::_scaled_mm(left.values, right.values.t(), left.scales, right.scales.view({1, -1}),
                        IfDefined(bias), /*scale_result=*/{}, at::kBFloat16,
                        /*use_fast_accum=*/true);
}

at::Tensor Fp8WeightGradient(const Fp8Rows& left, const at::Tensor& right) {
  const auto [exact, rounded] = Transpose(left, right);
  return LongProduct(exact, rounded.values).mul_(rounded.scales.t());
}

at::Tensor Fp8WeightGradient(const at::Tensor& left, const Fp8Rows& right) {
  const auto [exact, rounded] = Transpose(right, left);
  return LongProduct(rounded.values, exact).mul_(rounded.scales);
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def("fp8_transposes(Tensor values, Tensor scales, Tensor other) -> Tensor[]",
              [](const at::Tensor& values, const at::Tensor& scales, const at::Tensor& other) {
                CheckTensor("fp8_transposes", "values", values, values.sym_sizes(),
                            at::kFloat8_e4m3fn, other.device());
                CheckTensor("fp8_transposes", "scales", scales, {values.size(0), 1}, at::kFloat,
                            other.device());
                const auto [exact, rounded] = Transpose({values, scales}, other);
                return std::vector{exact, rounded.values, rounded.scales};
              });
  library.def("fp8_weight_gradient(Tensor left, Tensor right, bool left_by_rows) -> Tensor",
              [](const at::Tensor& left, const at::Tensor& right, bool left_by_rows) {
                return left_by_rows ? Fp8WeightGradient(QuantizeRows(left), right)
                                    : Fp8WeightGradient(left, QuantizeRows(right));
              });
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
