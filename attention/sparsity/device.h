// Helpers that query a GPU or CPU, copy data to it and time its work.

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

// Returns `values` as an int64 vector on `device`. The copy is asynchronous.
at::Tensor Upload(at::IntArrayRef values, at::Device device);

// Returns the model name of the GPU or CPU.
std::string DeviceName(at::Device device);

// Returns a GPU's total memory, or nothing for the CPU.
std::optional<int64_t> DeviceMemoryBytes(at::Device device);

// A stopwatch adds up the time that a device spends on the work that is launched between Start and
// Stop, or inside Time.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device) : device_(device) {}

  void Start();
  void Stop();

  template <typename Work>
  auto Time(Work&& work) {
    Start();
    auto result = std::forward<Work>(work)();
    Stop();
    return result;
  }

  // Waits for the timed work to end, and returns the sum of all the timed intervals.
  double Seconds() const;

 private:
  at::Device device_;
  std::chrono::steady_clock::time_point started_;
  std::chrono::duration<double> host_time_{};
  // On a GPU, this holds one CUDA event for each call of Start and one for each call of Stop.
  std::vector<c10::Event> marks_;
};

}  // namespace dsv::sparsity
