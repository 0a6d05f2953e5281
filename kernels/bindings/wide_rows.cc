#include "kernels/cuda/wide_rows.h"

#include <algorithm>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/runs.h"

namespace dsv::kernels::bindings {
namespace {

// `resident_warps` is how many a multiprocessor holds of the kernel.
cuda::WideRows ShapeOf(const at::Tensor& rows, const Fp8Rows& fp8, int64_t resident_warps) {
  const int64_t warps = CeilDiv(rows.size(1), 32 * cuda::kWideRowChannels);
  const int64_t blocks = std::min(rows.size(0), Multiprocessors(rows) * (resident_warps / warps));
  const bool wanted = fp8.values.defined();
  return {rows.size(0), static_cast<int>(rows.size(1)), static_cast<int>(blocks),
          wanted ? fp8.values.data_ptr() : nullptr,
          wanted ? fp8.scales.data_ptr<float>() : nullptr};
}

}  // namespace

Fp8Rows EmptyFp8(const at::Tensor& rows) {
  return {at::empty(rows.sizes(), rows.options().dtype(at::kFloat8_e4m3fn)),
          at::empty({rows.size(0), 1}, rows.options().dtype(at::kFloat))};
}

int Capability(at::Device device) {
  const at::Tensor there = at::empty({0}, device);
  return 10 * Attribute(there, cudaDevAttrComputeCapabilityMajor) +
         Attribute(there, cudaDevAttrComputeCapabilityMinor);
}

bool CanTakeRows(const at::Tensor& rows) {
  return HasKernels(rows) && rows.numel() > 0 && rows.size(1) % 8 == 0 &&
         rows.size(1) <= cuda::kWidestRow && rows.storage_offset() % 8 == 0;
}

Fp8Rows QuantizeRows(const at::Tensor& rows, bool after_gelu) {
  const c10::cuda::CUDAGuard guard(rows.device());
  Fp8Rows result = EmptyFp8(rows);
  C10_CUDA_CHECK(cuda::QuantizeRows(ShapeOf(rows, result, 48), rows.data_ptr(), after_gelu,
                                    c10::cuda::getCurrentCUDAStream()));
  return result;
}

GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient, bool fp8) {
  const c10::cuda::CUDAGuard guard(hidden.device());
  const Fp8Rows quantized = fp8 ? EmptyFp8(gradient) : Fp8Rows();
  const cuda::WideRows shape = ShapeOf(gradient, quantized, 32);
  const at::Tensor sums =
      at::empty({1, shape.blocks, shape.width}, hidden.options().dtype(at::kFloat));
  C10_CUDA_CHECK(cuda::GeluBackward(shape, hidden.data_ptr(), gradient.data_ptr(),
                                    sums.data_ptr<float>(), c10::cuda::getCurrentCUDAStream()));
  return {ColumnSums(sums)[0], quantized};
}

}  // namespace dsv::kernels::bindings
