#include "kernels/product_sum.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "kernels/fp8.h"

namespace dsv::kernels {
namespace {

Factor FactorOf(const at::Tensor& rows, bool fp8) {
  if (!fp8) return {rows, {}};
  const Fp8Rows quantized = QuantizeRows(rows);
  return {quantized.values, quantized.scales};
}

at::Tensor Exact(const Factor& factor) {
  const at::Tensor values = factor.values.to(at::kDouble);
  return factor.scales.defined() ? values * factor.scales : values;
}

void ExpectTheDefinition(at::Device device, int64_t depth, int64_t outputs) {
  at::manual_seed(0);
  const auto draw = [&](at::IntArrayRef sizes) {
    return at::randn(sizes, at::device(device)).to(at::kBFloat16);
  };
  for (const bool fp8 : {false, true}) {
    for (const int64_t rows : {int64_t{6}, int64_t{37}, kFewestFp8Rows, kFewestFp8Rows + 77}) {
      const Factor left = FactorOf(draw({rows, depth}), fp8);
      const Factor right = FactorOf(draw({outputs, depth}) / std::sqrt(depth), fp8);
      const at::Tensor sum = draw({rows, outputs});
      const at::Tensor bias = draw({outputs});
      const at::Tensor expected = sum + 0.5 * Exact(left).mm(Exact(right).t()) + bias;
      ProductSum(sum, sum, left, right, bias, 0.5);
      // The result is rounded to bf16, and FP8's fast accumulation adds about as much again.
      EXPECT_LT(((sum - expected).norm() / expected.norm()).item<double>(), 0x1p-7)
          << rows << (fp8 ? " rows in FP8" : " rows in bf16");
    }
  }
}

TEST(ProductSumTest, TheTwinMatchesFp64) { ExpectTheDefinition(at::kCPU, 64, 48); }

TEST(ProductSumTest, TheKernelMatchesFp64) {
  if (!at::hasCUDA() || !HasFp8(at::Device(at::kCUDA, 0))) GTEST_SKIP() << "needs a GPU";
  ExpectTheDefinition(at::kCUDA, 8192, 2048);
}

}  // namespace
}  // namespace dsv::kernels
