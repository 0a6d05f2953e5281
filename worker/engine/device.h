// Opens the trainer's device, and measures its memory and time.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dsv/v1/statistics.pb.h"

namespace dsv::trainer {

// Sets the process up to compute on `name`: "cpu", "cuda:I", or "auto" for the first GPU if there
// is one. `threads` of 0 leaves LibTorch's choice. Throws JobError if there is no such device, or
// if the GPU is too old for bf16.
c10::Device OpenDevice(const std::string& name, int threads);

// The GPU's UUID, as 16 bytes on the CPU.
at::Tensor GpuUuid(c10::Device device);

// The GPU memory that tensors can still take, including what the allocator has cached.
int64_t FreeBytes(c10::Device device);
// Caps tensors at `bytes`, and sets the allocator to fragment less. Use it when the GPU will be
// nearly full.
void LimitMemory(c10::Device device, double bytes);
int64_t PeakBytes(c10::Device device);  // 0 on the CPU.
// Lets other processes have the memory that no tensor is using.
void ReleaseCachedMemory(c10::Device device);

// Splits a step's time into parts, on a GPU by events on its stream.
class StepTimer {
 public:
  enum class Part { kData, kForward, kBackward, kUpdate };

  explicit StepTimer(c10::Device device);

  // Counts the time since the last call, or since the start, towards `part`. It does not wait.
  void Charge(Part part);
  v1::StepTimes Read() const;  // Waits for the last Charge.

 private:
  struct Mark {
    Part part;
    std::chrono::steady_clock::time_point time;
    std::optional<c10::Event> event;
  };

  c10::Device device_;
  std::vector<Mark> marks_;
};

}  // namespace dsv::trainer
