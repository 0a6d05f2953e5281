#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <type_traits>

namespace dsv::kernels::cuda {

template <typename... Parameters, typename... Arguments>
cudaError_t Launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                   cudaStream_t stream, const Arguments&... arguments) {
  // A kernel must ask for its dynamic shared memory if the total may pass 48 KiB.
  if (shared_bytes > 0) {
    const cudaError_t status = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
    if (status != cudaSuccess) return status;
  }
  kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
  return cudaGetLastError();
}

// Calls `run` with the constant that equals `value`, as a std::integral_constant.
template <int... kAllowed, typename Run>
cudaError_t WithConstant(int value, const Run& run) {
  cudaError_t status = cudaErrorInvalidValue;
  (void)((value == kAllowed && (status = run(std::integral_constant<int, kAllowed>()), true)) ||
         ...);
  return status;
}

}  // namespace dsv::kernels::cuda
