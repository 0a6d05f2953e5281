#pragma once

#include <cstdint>

namespace dsv::kernels::cuda {

// Per-head tables travel in a kernel's parameters, which spares a copy to the device.
inline constexpr int kMaxHeads = 128;

// A bf16 tensor [batch, heads, rows, dim] whose rows are dense and 16-byte aligned. Strides are in
// bytes.
struct Rows {
  char* data;
  int64_t batch_stride;
  int64_t head_stride;
  uint32_t row_stride;
};

}  // namespace dsv::kernels::cuda
