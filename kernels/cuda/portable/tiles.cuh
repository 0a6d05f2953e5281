// Shared-memory tiles and warp products for compute capability 8.0 and later. Every kernel here
// fits in 99 KiB of shared memory, the least that those devices have.

#pragma once

#include <type_traits>

#include "kernels/cuda/attention_math.cuh"

namespace dsv::kernels::cuda::portable {

// A thread cannot hold results for more channels, so wider heads take a block for each part.
template <int kDim>
inline constexpr int kResultChannels = kDim < 128 ? kDim : 128;

// Calls `run` with the head dimension as a compile-time constant.
template <typename Run>
cudaError_t WithDim(int dim, const Run& run) {
  switch (dim) {
    case 32:
      return run(std::integral_constant<int, 32>());
    case 64:
      return run(std::integral_constant<int, 64>());
    case 96:
      return run(std::integral_constant<int, 96>());
    case 128:
      return run(std::integral_constant<int, 128>());
    case 256:
      return run(std::integral_constant<int, 256>());
    default:
      return cudaErrorInvalidValue;
  }
}

template <int kRows, int kDim>
struct Tile {
  // The padding spreads a column over the banks.
  static constexpr int kRowBytes = 2 * kDim + 16;

  alignas(16) char bytes[kRows * kRowBytes];

  DSV_DEVICE uint32_t At(int row, int channel) const {
    return SharedAddress(bytes) + row * kRowBytes + 2 * channel;
  }

  // Has the block start copying: row_at(row, byte) gives each 16 bytes' source.
  template <typename RowAt>
  DSV_DEVICE void Fill(const RowAt& row_at) {
    constexpr int kLanesPerRow = kDim % 64 == 0 ? 8 : 4;
    const int channel = threadIdx.x % kLanesPerRow * 8;
    for (int row = threadIdx.x / kLanesPerRow; row < kRows; row += blockDim.x / kLanesPerRow) {
      const char* from = row_at(row, 2 * channel);
#pragma unroll
      for (int step = 0; step < kDim; step += 8 * kLanesPerRow)
        Copy16(At(row, channel + step), from + 2 * step);
    }
  }

  // result += a tile^T, where fragment_of(step, words) gives 16 channels of the warp's `a`.
  template <typename FragmentOf>
  DSV_DEVICE void AddDotProducts(float (&result)[kRows / 2], const FragmentOf& fragment_of) const {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t a[4];
      fragment_of(step, a);
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
        uint32_t b[4];
        LoadMatrices(b, At(row + Lane() % 8 + Lane() / 16 * 8, 16 * step + Lane() / 8 % 2 * 8));
        WarpMma(result + row / 2, a, b);
        WarpMma(result + row / 2 + 4, a, b + 2);
      }
    }
  }

  // sum += weights tile, over the channels from `first_channel`.
  template <int kSize>
  DSV_DEVICE void AddWeightedSum(float (&sum)[kSize], const float (&weights)[kRows / 2],
                                 int first_channel) const {
    uint32_t packed[kRows / 4];
    Pack(weights, packed);
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
#pragma unroll
      for (int channel = 0; channel < 2 * kSize; channel += 16) {
        uint32_t b[4];
        LoadMatrices<true>(b, At(row + Lane() % 16, first_channel + channel + Lane() / 16 * 8));
        WarpMma(sum + channel / 2, packed + row / 4, b);
        WarpMma(sum + channel / 2 + 4, packed + row / 4, b + 2);
      }
    }
  }

  // This warp's 16 rows, as the `a` of another tile's dot products.
  DSV_DEVICE auto WarpRows() const {
    return [this](int step, uint32_t(&a)[4]) {
      LoadMatrices(a, At(threadIdx.x / 32 * 16 + Lane() % 16, 16 * step + Lane() / 16 * 8));
    };
  }
};

// A fragment in registers, as the `a` of a tile's dot products.
template <int kSize>
DSV_DEVICE auto InRegisters(const uint32_t (&fragment)[kSize]) {
  return [&fragment](int step, uint32_t(&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = fragment[4 * step + i];
  };
}

// A tile's list entries, spread over the lanes of each warp.
template <int kRows>
class WarpEntries {
 public:
  WarpEntries() = default;
  DSV_DEVICE explicit WarpEntries(const int* from)
      : low_(from[Lane()]), high_(kRows > 32 ? from[32 + Lane()] : 0) {}

  // The whole warp must ask, for rows within the same 32.
  DSV_DEVICE int operator[](int row) const {
    return __shfl_sync(kAllLanes, row < 32 ? low_ : high_, row);
  }

 private:
  int low_, high_;
};

// Some rows of a group's keys and values.
template <int kRows, int kDim>
struct KeyValueTile {
  Tile<kRows, kDim> keys, values;

  DSV_DEVICE void Gather(const AttentionProblem& problem, int batch, int head,
                         WarpEntries<kRows> entries) {
    const EntryRows key_rows(problem.key, problem.tail_key, problem.keys, batch, head);
    const EntryRows value_rows(problem.value, problem.tail_value, problem.keys, batch, head);
    keys.Fill([&](int row, int byte) { return key_rows.At(entries[row], byte); });
    values.Fill([&](int row, int byte) { return value_rows.At(entries[row], byte); });
  }
};

// Calls use(stage, at) for each `at` below `end` in steps of kStep, while fill(stage, at) copies
// the next step into the other of two stages.
template <int kStep, typename Stage, typename Fill, typename Use>
DSV_DEVICE void DoubleBuffered(Stage (&stages)[2], int end, const Fill& fill, const Use& use) {
  if (end > 0) fill(stages[0], 0);
  for (int at = 0, stage = 0; at < end; at += kStep, stage ^= 1) {
    WaitForCopies();
    __syncthreads();
    if (at + kStep < end) fill(stages[stage ^ 1], at + kStep);
    use(stages[stage], at);
  }
}

}  // namespace dsv::kernels::cuda::portable
