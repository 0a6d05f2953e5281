#include "kernels/cuda/layers/wide_rows.h"

#include <algorithm>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/runs.h"

namespace dsv::kernels::bindings {
namespace {

// `resident_warps` is the number of the kernel's warps that fit on one multiprocessor.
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

Fp8Rows TransposeToFp8(const at::Tensor& matrix, const at::Tensor& factors) {
  const c10::cuda::CUDAGuard guard(matrix.device());
  const int64_t width = matrix.size(1), padded = CeilDiv(matrix.size(0), kFp8Unit) * kFp8Unit;
  const bool rounds = factors.defined();
  Fp8Rows result = {at::empty({width, padded}, matrix.options().dtype(at::kFloat8_e4m3fn)),
                    rounds ? at::zeros({width, 1}, factors.options()) : at::Tensor()};
  C10_CUDA_CHECK(cuda::TransposeToFp8(
      {matrix.size(0), padded, static_cast<int>(width), matrix.data_ptr(), DataOf<float>(factors),
       result.values.data_ptr(), rounds ? result.scales.data_ptr<float>() : nullptr},
      c10::cuda::getCurrentCUDAStream()));
  return result;
}

GeluGradient GeluBackward(const at::Tensor& hidden, const at::Tensor& gradient,
                          GeluResults results) {
  const c10::cuda::CUDAGuard guard(hidden.device());
  const Fp8Rows quantized = results != GeluResults::kInPlace ? EmptyFp8(gradient) : Fp8Rows();
  const Fp8Rows activated = results == GeluResults::kOnlyFp8 ? EmptyFp8(hidden) : Fp8Rows();
  const cuda::WideRows shape = ShapeOf(gradient, quantized, 32);
  const at::Tensor sums =
      at::empty({1, shape.blocks, shape.width}, hidden.options().dtype(at::kFloat));
  C10_CUDA_CHECK(cuda::GeluBackward(shape, ShapeOf(hidden, activated, 32), hidden.data_ptr(),
                                    gradient.data_ptr(), sums.data_ptr<float>(),
                                    c10::cuda::getCurrentCUDAStream()));
  return {ColumnSums(sums)[0], quantized, activated};
}

}  // namespace dsv::kernels::bindings
