#include "kernels/gelu.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {

GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient,
                          GeluResults results) {
  constexpr const char* kName = "gelu_backward_";
  CheckTensor(kName, "gradient", gradient, hidden.sym_sizes(), hidden.scalar_type(),
              hidden.device());
  TORCH_CHECK(hidden.dim() == 2 && hidden.is_contiguous() && gradient.is_contiguous(), kName,
              ": hidden is ", hidden.sizes(), "; it and its gradient must be dense [rows, width]");
  const at::NoGradGuard no_gradient;
  if constexpr (bindings::kBuilt) {
    if (bindings::CanTakeRows(hidden) && bindings::CanTakeRows(gradient))
      return bindings::GeluBackward(hidden, gradient, results);
  }
  return twins::GeluBackward(hidden, gradient, results);
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def("gelu_backward_(Tensor(a!) hidden, Tensor(b!) gradient, bool fp8) -> Tensor[]",
              [](const at::Tensor& hidden, const at::Tensor& gradient, bool fp8) {
                const GeluGradient result =
                    GeluBackward(hidden, gradient,
                                 fp8 ? GeluResults::kInPlaceAndFp8Gradient : GeluResults::kInPlace);
                return fp8 ? std::vector{result.column_sums, result.fp8.values, result.fp8.scales}
                           : std::vector{result.column_sums};
              });
  library.def(
      "gelu_backward_to_fp8(Tensor hidden, Tensor gradient) -> Tensor[]",
      [](const at::Tensor& hidden, const at::Tensor& gradient) {
        const auto [sums, fp8, activated] = GeluBackward(hidden, gradient, GeluResults::kOnlyFp8);
        return std::vector{sums, fp8.values, fp8.scales, activated.values, activated.scales};
      });
}

}  // namespace dsv::kernels
