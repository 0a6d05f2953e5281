// Opens the CPU or GPU that this process trains on, and measures and limits its use of GPU memory.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <string>

namespace dsv::trainer {

// Makes this process compute on the device `name`: "cpu", "cuda:INDEX", or "auto" (the first GPU,
// or the CPU if there is no GPU). `threads` is the number of CPU threads; 0 lets LibTorch choose.
// Throws JobError if the device does not exist, or is a GPU too old for bf16.
c10::Device OpenDevice(const std::string& name, int threads);

// Returns the GPU's UUID as a CPU tensor of 16 bytes.
at::Tensor GpuUuid(c10::Device device);

// Returns the GPU memory available for new tensors, including the LibTorch allocator's cache.
int64_t FreeBytes(c10::Device device);
// Limits this process's tensors to `bytes` of GPU memory. To reduce fragmentation, it also enables
// the allocator's `expandable_segments` option, unless PYTORCH_[CUDA_]ALLOC_CONF is set.
void LimitMemory(c10::Device device, double bytes);
// Returns the peak GPU memory that this process's tensors have used so far, or 0 on the CPU.
int64_t PeakBytes(c10::Device device);
// Frees the allocator's cached GPU memory, so that other processes can use it.
void ReleaseCachedMemory(c10::Device device);

}  // namespace dsv::trainer
