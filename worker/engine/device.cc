#include "worker/engine/device.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "worker/io/errors.h"

#ifdef DSV_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace dsv::trainer {
namespace {

constexpr size_t kAllPools = 0;

c10::Device OpenCpu() {
  // Flush denormal numbers to zero. Softmax produces them, and they make a CPU many times slower.
  at::globalContext().setFlushDenormal(true);
  // Make malloc keep freed memory. Returning it to the OS would cause page faults in every step.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  return at::kCPU;
}

}  // namespace

c10::Device OpenDevice(const std::string& name, int threads) {
  if (threads > 0) at::set_num_threads(threads);
  if (name == "cpu") return OpenCpu();
  const int gpus = at::hasCUDA() ? static_cast<int>(at::detail::getCUDAHooks().deviceCount()) : 0;
  if (name == "auto" && gpus == 0) return OpenCpu();

  int index = 0;
  const bool known = name == "auto" || name == "cuda" ||
                     (name.starts_with("cuda:") && absl::SimpleAtoi(name.substr(5), &index));
  if (!known || index < 0 || index >= gpus) {
    throw JobError(absl::StrCat(
        "--device is ", name, "; allowed: auto, cpu",
        gpus == 0 ? " (this program sees no GPU)" : absl::StrCat(", cuda:0 to cuda:", gpus - 1)));
  }
  const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(index));
  at::accelerator::setDeviceIndex(device.index());
  at::globalContext().lazyInitDevice(at::kCUDA);
#ifdef DSV_CUDA
  if (const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(device.index()); gpu.major < 8) {
    throw JobError(absl::StrCat(gpu.name, " has compute capability ", gpu.major, ".", gpu.minor,
                                "; allowed: 8.0 or more, which bf16 needs, or --device cpu"));
  }
#endif
  return device;
}

at::Tensor GpuUuid([[maybe_unused]] c10::Device device) {
  at::Tensor uuid = at::zeros({16}, at::kByte);
#ifdef DSV_CUDA
  std::memcpy(uuid.data_ptr(), at::cuda::getDeviceProperties(device.index())->uuid.bytes,
              uuid.nbytes());
#endif
  return uuid;
}

int64_t FreeBytes(c10::Device device) {
  const auto stats = at::accelerator::getDeviceStats(device.index());
  return static_cast<int64_t>(at::accelerator::getMemoryInfo(device.index()).first) +
         stats.reserved_bytes[kAllPools].current - stats.allocated_bytes[kAllPools].current;
}

void LimitMemory([[maybe_unused]] c10::Device device, [[maybe_unused]] double bytes) {
#ifdef DSV_CUDA
  if (std::getenv("PYTORCH_ALLOC_CONF") == nullptr &&
      std::getenv("PYTORCH_CUDA_ALLOC_CONF") == nullptr) {
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  }
  const auto total = static_cast<double>(at::accelerator::getMemoryInfo(device.index()).second);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(1.0, bytes / total), device.index());
#endif
}

int64_t PeakBytes(c10::Device device) {
  if (device.is_cpu()) return 0;
  return at::accelerator::getDeviceStats(device.index()).allocated_bytes[kAllPools].peak;
}

void ReleaseCachedMemory(c10::Device device) {
  if (!device.is_cpu()) at::accelerator::emptyCache();
}

}  // namespace dsv::trainer
