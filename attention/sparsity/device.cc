#include "attention/sparsity/device.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <fstream>

#ifdef DSV_CUDA
#include <cuda_runtime_api.h>
#endif

namespace dsv::sparsity {
namespace {

c10::Event MarkStream(at::Device device) {
  c10::Event event(device.type(), c10::EventFlag::BACKEND_DEFAULT);  // The flag enables timing.
  event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

#ifdef DSV_CUDA
cudaDeviceProp Properties(at::Device device) {
  cudaDeviceProp properties{};
  const cudaError_t error = cudaGetDeviceProperties(&properties, std::max<int>(device.index(), 0));
  TORCH_CHECK(error == cudaSuccess, "cannot query ", device, ": ", cudaGetErrorString(error));
  return properties;
}
#endif

}  // namespace

at::Tensor Upload(at::IntArrayRef values, at::Device device) {
  // The buffer is pinned, because a copy from pageable memory would block until the stream is idle.
  const at::Tensor host =
      at::empty({std::ssize(values)}, at::TensorOptions(at::kLong).pinned_memory(!device.is_cpu()));
  std::ranges::copy(values, host.data_ptr<int64_t>());
  return host.to(host.options().device(device), /*non_blocking=*/true);
}

std::string DeviceName(at::Device device) {
#ifdef DSV_CUDA
  if (device.is_cuda()) return Properties(device).name;
#endif
  if (device.is_cpu()) {
    std::ifstream cpuinfo("/proc/cpuinfo");
    for (std::string line; std::getline(cpuinfo, line);) {
      const size_t colon = line.find(": ");
      if (line.starts_with("model name") && colon != std::string::npos) {
        return line.substr(colon + 2);
      }
    }
  }
  return c10::DeviceTypeName(device.type());
}

std::optional<int64_t> DeviceMemoryBytes([[maybe_unused]] at::Device device) {
#ifdef DSV_CUDA
  if (device.is_cuda()) return static_cast<int64_t>(Properties(device).totalGlobalMem);
#endif
  return std::nullopt;
}

void Stopwatch::Start() {
  if (device_.is_cpu()) {
    started_ = std::chrono::steady_clock::now();
  } else {
    marks_.push_back(MarkStream(device_));
  }
}

void Stopwatch::Stop() {
  if (device_.is_cpu()) {
    host_time_ += std::chrono::steady_clock::now() - started_;
  } else {
    marks_.push_back(MarkStream(device_));
  }
}

double Stopwatch::Seconds() const {
  double seconds = host_time_.count();
  for (size_t end = 1; end < marks_.size(); end += 2) {
    marks_[end].synchronize();
    seconds += marks_[end - 1].elapsedTime(marks_[end]) / 1000;
  }
  return seconds;
}

}  // namespace dsv::sparsity
