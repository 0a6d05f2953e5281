// Compares the kernels with their twins on small random inputs, for a kind of GPU that may never
// have run them.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace dsv::kernels {

// About five times bf16's own error.
inline constexpr double kSelfCheckTolerance = 0.02;

// Runs every kernel that bf16 heads and groups of these sizes would take, forward and backward.
// Throws c10::Error, naming the first whose relative error is larger.
void CheckKernels(at::Device device, int64_t head_dim, int64_t group_size,
                  double tolerance = kSelfCheckTolerance);

// The same for FP8 products, on a device that has them.
void CheckFp8Products(at::Device device);

}  // namespace dsv::kernels
