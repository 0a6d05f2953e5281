// Compares the CUDA kernels with their plain ATen versions on small random inputs, because they may
// never have been tested on the user's type of GPU.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace dsv::kernels {

// The largest relative error allowed. It is about five times bf16's own rounding error.
inline constexpr double kSelfCheckTolerance = 0.02;

// Runs every kernel that bf16 training uses at this head dimension and query group size, forward
// and backward. Throws c10::Error, naming the first kernel whose error exceeds `tolerance`.
void CheckKernels(at::Device device, int64_t head_dim, int64_t group_size,
                  double tolerance = kSelfCheckTolerance);

// Checks the FP8 kernels in the same way. The device must support FP8.
void CheckFp8Products(at::Device device);

}  // namespace dsv::kernels
