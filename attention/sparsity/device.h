// Giving work to a device, and timing it, without waiting for it.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace dsv::sparsity {

// int64 [values.size()] on `device`.
at::Tensor Upload(at::IntArrayRef values, at::Device device);

// The model of the GPU or CPU.
std::string DeviceName(at::Device device);

// A GPU's whole memory. Absent for the CPU.
std::optional<int64_t> DeviceMemoryBytes(at::Device device);

// Adds up the time that a device spends on the work given to it inside Time.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device) : device_(device) {}

  template <typename Work>
  auto Time(Work&& work) {
    Start();
    auto result = std::forward<Work>(work)();
    Stop();
    return result;
  }

  // Waits for that work to end.
  double Seconds() const;

 private:
  void Start();
  void Stop();

  at::Device device_;
  std::chrono::steady_clock::time_point started_;
  std::chrono::duration<double> host_time_{};
  std::vector<c10::Event> marks_;  // On a GPU: each interval's start, then its end.
};

}  // namespace dsv::sparsity
