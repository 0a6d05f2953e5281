// Opens the trainer's device, and measures its memory.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <string>

namespace dsv::trainer {

// Sets the process up to compute on the device `name`, which is "cpu", "cuda:INDEX", or "auto" for
// the first GPU if there is one. If `threads` is 0, LibTorch chooses the number of CPU threads.
// Throws JobError if there is no such device, or if the GPU is too old for bf16.
c10::Device OpenDevice(const std::string& name, int threads);

// Returns the GPU's UUID, as 16 bytes on the CPU.
at::Tensor GpuUuid(c10::Device device);

// Returns the GPU memory that new tensors can still take, including what the allocator has cached.
int64_t FreeBytes(c10::Device device);
// Limits the GPU memory of this process's tensors to `bytes`. It also turns on the allocator's
// expandable segments to reduce fragmentation, unless the environment configures the allocator.
void LimitMemory(c10::Device device, double bytes);
// Returns the peak GPU memory that tensors have taken, or 0 on the CPU.
int64_t PeakBytes(c10::Device device);
// Empties the allocator's cache, so that other processes can use that GPU memory.
void ReleaseCachedMemory(c10::Device device);

}  // namespace dsv::trainer
