#pragma once

#include <cstdint>

namespace dsv::kernels::cuda {

// Per-head tables have a fixed size so that they can be kernel parameters, which saves a copy.
inline constexpr int kMaxHeads = 128;

// A bf16 tensor [batch, heads, rows, dim] with contiguous, 16-byte aligned rows and byte strides.
struct Rows {
  char* data;
  int64_t batch_stride;
  int64_t head_stride;
  uint32_t row_stride;
};

}  // namespace dsv::kernels::cuda
