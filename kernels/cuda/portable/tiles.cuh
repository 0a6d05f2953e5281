// Shared-memory tiles and warp products for compute capability 8.0 and later. Every kernel here
// fits in 99 KiB of shared memory, the least that those devices have.

#pragma once

#include "kernels/cuda/attention_math.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::portable {

// Calls `run` with the head dimension as a compile-time constant.
template <typename Run>
cudaError_t WithDim(int dim, const Run& run) {
  return WithConstant<32, 64, 96, 128, 256>(dim, run);
}

// A matrix in shared memory. Its products handle kSets sets of 16 rows, to reuse each read.
template <int kRows, int kDim>
struct Tile {
  // The padding spreads a column over the banks.
  static constexpr int kRowBytes = 2 * kDim + 16;

  alignas(16) char bytes[kRows * kRowBytes];

  DSV_DEVICE uint32_t At(int row, int channel) const {
    return SharedAddress(bytes) + row * kRowBytes + 2 * channel;
  }

  DSV_DEVICE __nv_bfloat16& ElementAt(int row, int channel) {
    return reinterpret_cast<__nv_bfloat16*>(bytes + row * kRowBytes)[channel];
  }
  // Returns the 16 bytes that start at this element.
  DSV_DEVICE uint4& PieceAt(int row, int channel) {
    return reinterpret_cast<uint4&>(ElementAt(row, channel));
  }

  // Starts filling the tile with `threads` threads. row_at(row, byte) gives the source address.
  template <typename RowAt>
  DSV_DEVICE void Fill(int threads, const RowAt& row_at) {
    constexpr int kLanesPerRow = kDim % 64 == 0 ? 8 : 4;
    const int channel = threadIdx.x % kLanesPerRow * 8;
    for (int row = threadIdx.x / kLanesPerRow; row < kRows; row += threads / kLanesPerRow) {
      const char* from = row_at(row, 2 * channel);
#pragma unroll
      for (int step = 0; step < kDim; step += 8 * kLanesPerRow)
        Copy16(At(row, channel + step), from + 2 * step);
    }
  }

  // result += a tile^T, where fragment_of(set, step, words) gives 16 channels of the warp's `a`.
  template <int kSets, typename FragmentOf>
  DSV_DEVICE void AddDotProducts(float (&result)[kSets][kRows / 2],
                                 const FragmentOf& fragment_of) const {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t a[kSets][4];
#pragma unroll
      for (int set = 0; set < kSets; ++set) fragment_of(set, step, a[set]);
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
        uint32_t b[4];
        LoadMatrices(b, At(row + Lane() % 8 + Lane() / 16 * 8, 16 * step + Lane() / 8 % 2 * 8));
#pragma unroll
        for (int set = 0; set < kSets; ++set) {
          WarpMma(result[set] + row / 2, a[set], b);
          WarpMma(result[set] + row / 2 + 4, a[set], b + 2);
        }
      }
    }
  }

  // sum += a tile, over the channels from `first_channel`. A step of `a` is 16 of the tile's rows.
  template <int kSets, int kSize, typename FragmentOf>
  DSV_DEVICE void AddWeightedSum(float (&sum)[kSets][kSize], const FragmentOf& fragment_of,
                                 int first_channel) const {
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      uint32_t a[kSets][4];
#pragma unroll
      for (int set = 0; set < kSets; ++set) fragment_of(set, step, a[set]);
#pragma unroll
      for (int channel = 0; channel < 2 * kSize; channel += 16) {
        uint32_t b[4];
        LoadMatrices<true>(b,
                           At(16 * step + Lane() % 16, first_channel + channel + Lane() / 16 * 8));
#pragma unroll
        for (int set = 0; set < kSets; ++set) {
          WarpMma(sum[set] + channel / 2, a[set], b);
          WarpMma(sum[set] + channel / 2 + 4, a[set], b + 2);
        }
      }
    }
  }

  // Returns the 16 rows from `first`, as the left operand `a` of another tile's product.
  DSV_DEVICE auto RowsFrom(int first) const {
    return [this, first](int, int step, uint32_t(&a)[4]) {
      LoadMatrices(a, At(first + Lane() % 16, 16 * step + Lane() / 16 * 8));
    };
  }

  // Returns the transposed tile, as the left operand `a` of another tile's product.
  DSV_DEVICE auto Transposed() const {
    return [this](int set, int step, uint32_t(&a)[4]) {
      LoadMatrices<true>(
          a, At(16 * step + Lane() % 8 + Lane() / 16 * 8, 16 * set + Lane() / 8 % 2 * 8));
    };
  }

  // Writes the 16 rows from `first`.
  DSV_DEVICE void Store(int first, const uint32_t (&fragment)[kDim / 4]) {
    char* own = bytes + (first + Lane() / 4) * kRowBytes + 4 * QuadLane();
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i)
      *reinterpret_cast<uint32_t*>(own + i % 2 * 8 * kRowBytes + i / 2 * 16) = fragment[i];
  }
};

// Wraps fragments in registers as the left operand `a` of a tile's product.
template <int kSets, int kSize>
DSV_DEVICE auto InRegisters(const uint32_t (&fragments)[kSets][kSize]) {
  return [&fragments](int set, int step, uint32_t(&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = fragments[set][4 * step + i];
  };
}

// Calls use(stage, at) for each `at` below `end` in steps of kStep, while fill(stage, at) copies
// the next step into the other of two stages. The caller has begun to fill the first.
template <int kStep, typename Stage, typename Fill, typename Use>
DSV_DEVICE void DoubleBuffered(Stage (&stages)[2], int end, const Fill& fill, const Use& use) {
  for (int at = 0, stage = 0; at < end; at += kStep, stage ^= 1) {
    WaitForCopies();
    __syncthreads();
    if (at + kStep < end) fill(stages[stage ^ 1], at + kStep);
    use(stages[stage], at);
  }
}

}  // namespace dsv::kernels::cuda::portable
