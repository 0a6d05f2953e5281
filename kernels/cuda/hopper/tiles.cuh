// Shared-memory tiles of 64, 128 or 256 bf16 channels, and the warpgroup products over them.

#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>
#include <utility>

#include "kernels/cuda/attention_math.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::hopper {

inline constexpr int kWarpgroup = 128;
// A warpgroup's product has this many rows.
inline constexpr int kProductRows = 64;

using Barrier = cutlass::arch::ClusterBarrier;

DSV_DEVICE int RowOfThread() { return threadIdx.x % kWarpgroup / 8; }
DSV_DEVICE int ByteOfThread() { return threadIdx.x % 8 * 16; }
DSV_DEVICE int OffsetOfThread() {
  return RowOfThread() * 128 + (ByteOfThread() ^ (RowOfThread() % 8 * 16));
}

// This lane's first row of its warpgroup's products.
DSV_DEVICE int ProductRow() { return threadIdx.x % kWarpgroup / 32 * 16 + Lane() / 4; }

// Returns this lane's ldmatrix or stmatrix offset within a panel (64 channels of a tile), for the
// `step`-th set of 16 channels in a warpgroup's 64 rows.
DSV_DEVICE int OffsetOfMatrixRow(int first_row, int step) {
  return (first_row + threadIdx.x % kWarpgroup / 32 * 16 + Lane() % 16) * 128 +
         ((2 * step + Lane() / 16) ^ (Lane() % 8)) * 16;
}

// The block's dynamic shared memory. With no static allocation it starts 1024-byte aligned.
template <typename Shared>
DSV_DEVICE Shared& SharedMemory() {
  static_assert(sizeof(Shared) <= 227 * 1024);
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Calls `run` with the head dimension as a compile-time constant.
template <typename Run>
cudaError_t WithDim(int dim, const Run& run) {
  return WithConstant<64, 128, 256>(dim, run);
}

// A tile is stored as panels of 64 channels. Each has 128-byte rows and uses the 128-byte swizzle.
template <int kRows, int kDim>
struct alignas(1024) Tile {
  static constexpr int kPanels = kDim / 64;
  static constexpr int kPanelBytes = kRows * 128;
  // When a warpgroup fills the tile, each set of 8 threads copies every 16th row.
  static constexpr int kRowsPerThread = kRows / 16;

  char bytes[kPanels * kPanelBytes];

  // Starts copying the rows whose indices LoadEntries put in `entries`.
  DSV_DEVICE void Gather(const EntryRows& rows, const int (&entries)[kRowsPerThread],
                         bool may_hold_tail) {
    const auto copy = [&](int i, const char* from) {
      const uint32_t to = SharedAddress(bytes) + OffsetOfThread() + i * 16 * 128;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        Copy16(to + panel * kPanelBytes, from + panel * 128);
    };
    if (may_hold_tail) {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) copy(i, rows.At(entries[i], ByteOfThread()));
    } else {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) copy(i, rows.KeyAt(entries[i], ByteOfThread()));
    }
  }

  // Starts copying the rows at consecutive positions of `order`, from `first`. Positions from `end`
  // on are filled with zeros.
  DSV_DEVICE void Load(const Rows& rows, RowOrder order, int batch, int head, int first, int end) {
    int from_rows[kRowsPerThread];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      from_rows[i] = order[min(first + RowOfThread() + 16 * i, end - 1)];
    const uint32_t to = SharedAddress(bytes) + OffsetOfThread();
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = first + RowOfThread() + 16 * i;
      const char* from = RowOf(rows, batch, head, from_rows[i]) + ByteOfThread();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        Copy16OrZero(to + i * 16 * 128 + panel * kPanelBytes, from + panel * 128, row < end);
    }
  }

  // Reads 64 channels of a warpgroup's 64 rows, in the order that Panel::Store takes.
  DSV_DEVICE void Read(int first_row, int channel, uint32_t (&fragment)[16]) const {
    const uint32_t panel = SharedAddress(bytes) + channel / 64 * kPanelBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t four[4];
      LoadMatrices(four, panel + OffsetOfMatrixRow(first_row, i));
#pragma unroll
      for (int j = 0; j < 4; ++j) fragment[4 * i + j] = four[j];
    }
  }

  // A wgmma operand that starts at `row`.
  struct Operand {
    static constexpr int kSteps = kDim / 16;
    uint32_t low_word;

    DSV_DEVICE uint64_t At(int byte) const {
      constexpr uint64_t kEightRowsAndSwizzle = (1024 / 16) | (1u << 30);
      return kEightRowsAndSwizzle << 32 | (low_word + byte / 16);
    }
    DSV_DEVICE uint64_t Channels(int step) const {
      return At(step / 4 * kPanelBytes + step % 4 * 32);
    }
    DSV_DEVICE uint64_t Rows(int step) const { return At(step * 16 * 128); }
  };

  DSV_DEVICE Operand From(int row, int channel = 0) const {
    return {(SharedAddress(bytes) + channel / 64 * kPanelBytes + row * 128) / 16 |
            (kPanelBytes / 16) << 16};
  }
};

// Holds a product of 64 columns, which is written from registers and later read transposed.
template <int kRows>
struct alignas(1024) Panel {
  char bytes[kRows * 128];

  // Writes a warpgroup's 64 rows from `first_row`.
  DSV_DEVICE void Store(int first_row, const uint32_t (&fragment)[16]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* four = fragment + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       SharedAddress(bytes) + OffsetOfMatrixRow(first_row, i)),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                   : "memory");
    }
  }

  DSV_DEVICE typename Tile<kRows, 64>::Operand From(int row) const {
    return {(SharedAddress(bytes) + row * 128) / 16};
  }
};

template <int kDim>
DSV_DEVICE void PrefetchRow(const char* row) {
#pragma unroll
  for (int byte = 0; byte < 2 * kDim; byte += 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row + byte));
}

// Reads the indices of the rows that this thread gathers into a tile.
template <int kCount>
DSV_DEVICE void LoadEntries(const int* from, int (&entries)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) entries[i] = from[RowOfThread() + 16 * i];
}

// Keeps the compiler from moving accesses to `values` across this point.
template <typename T, int kSize>
DSV_DEVICE void Pin(T (&values)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(values[i]);
}

// Waits until at most kPending products are in flight. `results` are the finished accumulators.
template <int kPending, typename... Results>
DSV_DEVICE void WaitForProducts(Results&... results) {
  cute::warpgroup_wait<kPending>();
  (Pin(results), ...);
}

namespace detail {

namespace gmma = cute::SM90::GMMA;

template <typename Instruction, int kSize, typename... Operands>
DSV_DEVICE void Issue(float (&sum)[kSize], bool accumulate, const Operands&... operands) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(operands..., sum[kIndex]...,
                     accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kSize>());
}

// Chooses the instruction for 64, 128 or 256 columns.
template <int kColumns, typename... Instructions>
using ByColumns = std::tuple_element_t<kColumns / 128, std::tuple<Instructions...>>;

template <int kColumns, gmma::Major kMajor>
using FromRegisters = ByColumns<kColumns, gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, kMajor>,
                                gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, kMajor>,
                                gmma::MMA_64x256x16_F32BF16BF16_RS<gmma::Major::K, kMajor>>;

template <int kColumns, gmma::Major kMajor>
using FromShared = ByColumns<kColumns, gmma::MMA_64x64x16_F32BF16BF16_SS<kMajor, kMajor>,
                             gmma::MMA_64x128x16_F32BF16BF16_SS<kMajor, kMajor>>;

}  // namespace detail

// Starts result = a b^T over the channels, with `a` in registers.
template <int kSize, typename Operand>
DSV_DEVICE void StartDotProducts(float (&result)[kSize], const uint32_t (&a)[4 * Operand::kSteps],
                                 Operand b) {
  using Instruction = detail::FromRegisters<2 * kSize, detail::gmma::Major::K>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Operand::kSteps; ++step) {
    const uint32_t* four = a + 4 * step;
    detail::Issue<Instruction>(result, step > 0, four[0], four[1], four[2], four[3],
                               b.Channels(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts result = a b^T for 64 columns, with `a` in shared memory.
template <typename Left, typename Right>
DSV_DEVICE void StartDotProducts(float (&result)[32], Left a, Right b)
  requires std::is_class_v<Left>
{
  using Instruction = detail::FromShared<64, detail::gmma::Major::K>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Right::kSteps; ++step) {
    detail::Issue<Instruction>(result, step > 0, a.Channels(step), b.Channels(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sum += weights * rows.
template <int kSums, int kSize, typename Operand>
DSV_DEVICE void StartWeightedSum(float (&sum)[kSums], uint32_t (&weights)[kSize], Operand rows) {
  using Instruction = detail::FromRegisters<2 * kSums, detail::gmma::Major::MN>;
  Pin(weights);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSize / 4; ++step) {
    const uint32_t* four = weights + 4 * step;
    detail::Issue<Instruction>(sum, true, four[0], four[1], four[2], four[3], rows.Rows(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sum = weights^T * rows.
template <int kRows, int kSums, typename Left, typename Right>
DSV_DEVICE void StartTransposedSum(float (&sum)[kSums], Left weights, Right rows) {
  using Instruction = detail::FromShared<2 * kSums, detail::gmma::Major::MN>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step)
    detail::Issue<Instruction>(sum, step > 0, weights.Rows(step), rows.Rows(step));
  cute::warpgroup_commit_batch();
}

}  // namespace dsv::kernels::cuda::hopper
