// Helpers that the bindings use to inspect a tensor and its GPU.

#pragma once

#include <ATen/ATen.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <cstdint>
#include <limits>

#include "kernels/cuda/rows.h"

namespace dsv::kernels::bindings {

inline int Attribute(const at::Tensor& tensor, cudaDeviceAttr attribute) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, tensor.get_device()));
  return value;
}

inline int Multiprocessors(const at::Tensor& tensor) {
  return Attribute(tensor, cudaDevAttrMultiProcessorCount);
}

// Returns whether the tensor is bf16 and its GPU has bf16 tensor cores.
inline bool HasKernels(const at::Tensor& tensor) {
  return tensor.is_cuda() && tensor.scalar_type() == at::kBFloat16 &&
         Attribute(tensor, cudaDevAttrComputeCapabilityMajor) >= 8;
}

// Returns the tensor if 16-byte loads can read its rows, and an aligned copy otherwise.
inline at::Tensor Aligned(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  bool aligned =
      reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 && tensor.stride(-1) == 1;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    aligned &= tensor.size(dim) == 1 || tensor.stride(dim) * tensor.element_size() % 16 == 0;
  }
  return aligned ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Views an Aligned tensor, which must outlive the launch. An undefined tensor gives a null view.
inline cuda::Rows RowsOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const int64_t bytes = tensor.element_size();
  const int64_t row_stride = tensor.size(2) > 1 ? tensor.stride(2) * bytes : 0;
  TORCH_CHECK(row_stride <= std::numeric_limits<uint32_t>::max(), "dsv: rows lie ", row_stride,
              " bytes apart; the kernels take less than 4 GiB");
  return {static_cast<char*>(tensor.data_ptr()), tensor.stride(0) * bytes, tensor.stride(1) * bytes,
          static_cast<uint32_t>(row_stride)};
}

// An undefined tensor is returned unchanged.
inline at::Tensor Contiguous(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

// Returns a Contiguous tensor's data, or null if the tensor is undefined.
template <typename T>
const T* DataOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

}  // namespace dsv::kernels::bindings
