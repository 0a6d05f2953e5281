#include "kernels/product_sum.h"

#include <ATen/ATen.h>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {

bool CanFuseProductSum([[maybe_unused]] const at::Tensor& addend, [[maybe_unused]] int64_t depth) {
  if constexpr (bindings::kBuilt) return bindings::CanFuseProductSum(addend, depth);
  return false;
}

void ProductSum(const at::Tensor& result, const at::Tensor& addend, const Factor& left,
                const Factor& right, const at::Tensor& bias, float scale) {
  if constexpr (bindings::kBuilt) {
    const bool few_fp8_rows = left.scales.defined() && left.values.size(0) < kFewestFp8Rows;
    if (!few_fp8_rows && bindings::CanFuseProductSum(addend, left.values.size(1))) {
      return bindings::ProductSum(result, Dense(addend), {Dense(left.values), Dense(left.scales)},
                                  {Dense(right.values), Dense(right.scales)}, Dense(bias), scale);
    }
  }
  result.copy_(twins::ProductSum(addend, left, right, bias, scale));
}

}  // namespace dsv::kernels
