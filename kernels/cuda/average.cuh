#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/segments.h"

namespace dsv::kernels::cuda {

// Writes to `mean` the mean of up to kRun rows of one head, at the positions `places` in `order`.
// One whole warp must call it, and each half-warp reads half of the rows.
template <int kRun>
DSV_DEVICE void Average(const Rows& rows, int batch, int head, RowOrder order, Range places,
                        int dim, char* mean) {
  constexpr int kInFlight = 8;
  const int length = places.size();
  // The row indices are looked up first, so that each iteration waits for memory only once.
  const auto row_at = [&](int at) { return order[min(places.begin + at, places.end - 1)]; };
  const int early = row_at(Lane()), late = kRun > 32 ? row_at(32 + Lane()) : 0;
  for (int first_channel = 0; first_channel < dim; first_channel += 128) {
    const int channel = first_channel + Lane() % 16 * 8;
    float sums[8] = {};
    for (int first = Lane() / 16; first < kRun; first += 2 * kInFlight) {
      uint4 packed[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + 2 * i;
        const auto* from = reinterpret_cast<const uint4*>(
            RowOf(rows, batch, head, __shfl_sync(kAllLanes, first < 32 ? early : late, row)) +
            2 * channel);
        packed[i] = row < length && channel < dim ? __ldg(from) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < 8 * kInFlight; i += 8) {
        float values[8];
        Unpack(packed[i / 8], values);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[j] += values[j];
      }
    }
    for (float& sum : sums) sum = (sum + __shfl_xor_sync(kAllLanes, sum, 16)) / length;
    uint32_t words[4];
    Pack(sums, words);
    if (Lane() < 16 && channel < dim) {
      *reinterpret_cast<uint4*>(mean + 2 * channel) = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace dsv::kernels::cuda
