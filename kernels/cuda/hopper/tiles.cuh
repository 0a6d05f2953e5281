// Shared-memory tiles of 128 bf16 channels, and the warpgroup products over them.

#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "kernels/cuda/attention_math.cuh"

namespace dsv::kernels::cuda::hopper {

inline constexpr int kDim = 128;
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

// The block's dynamic shared memory. With no static allocation it starts 1024-byte aligned.
template <typename Shared>
DSV_DEVICE Shared& SharedMemory() {
  static_assert(sizeof(Shared) <= 227 * 1024);
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Two panels of 64 channels, each with 128-byte rows under the 128-byte swizzle.
template <int kRows>
struct alignas(1024) Tile {
  static constexpr int kPanelBytes = kRows * 128;
  // When a warpgroup fills the tile, each 8 threads take every 16th row.
  static constexpr int kRowsPerThread = kRows / 16;

  char bytes[2 * kPanelBytes];

  // Starts copying the rows that `entries`, from LoadEntries, name.
  DSV_DEVICE void Gather(const EntryRows& rows, const int (&entries)[kRowsPerThread],
                         bool may_hold_tail) {
    const auto copy = [&](int i, const char* from) {
      const uint32_t to = SharedAddress(bytes) + OffsetOfThread() + i * 16 * 128;
      Copy16(to, from);
      Copy16(to + kPanelBytes, from + 128);
    };
    if (may_hold_tail) {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) copy(i, rows.At(entries[i], ByteOfThread()));
    } else {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) copy(i, rows.KeyAt(entries[i], ByteOfThread()));
    }
  }

  // The same for consecutive places from `first`; those from `end` on are zeros.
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
      Copy16OrZero(to + i * 16 * 128, from, row < end);
      Copy16OrZero(to + i * 16 * 128 + kPanelBytes, from + 128, row < end);
    }
  }

  // A wgmma operand that starts at `row`.
  struct Operand {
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

  DSV_DEVICE Operand From(int row) const {
    return {(SharedAddress(bytes) + row * 128) / 16 | (kPanelBytes / 16) << 16};
  }
};

// Products of 64 columns, written from registers to be read transposed.
template <int kRows>
struct alignas(1024) Panel {
  char bytes[kRows * 128];

  // Writes a warpgroup's 64 rows from `first_row`.
  DSV_DEVICE void Store(int first_row, const uint32_t (&fragment)[16]) {
    const uint32_t row =
        SharedAddress(bytes) + (first_row + threadIdx.x % kWarpgroup / 32 * 16 + Lane() % 16) * 128;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* four = fragment + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       row + ((2 * i + Lane() / 16) ^ (Lane() % 8)) * 16),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                   : "memory");
    }
  }

  DSV_DEVICE typename Tile<kRows>::Operand From(int row) const {
    return {(SharedAddress(bytes) + row * 128) / 16};
  }
};

// Starts a row on its way to L2.
DSV_DEVICE void PrefetchRow(const char* row) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(row));
  asm volatile("prefetch.global.L2 [%0];" ::"l"(row + 128));
}

// Reads this thread's share of a tile's list entries.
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

// Waits until at most kPending products are in flight; `results` are those that this completes.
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

template <int kColumns, gmma::Major kMajor>
using FromRegisters =
    std::conditional_t<kColumns == 64, gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, kMajor>,
                       gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, kMajor>>;

}  // namespace detail

// Starts result = a b^T over the 128 channels, with `a` in registers.
template <int kSize, typename Operand>
DSV_DEVICE void StartDotProducts(float (&result)[kSize], const uint32_t (&a)[kDim / 4], Operand b) {
  using Instruction = detail::FromRegisters<2 * kSize, detail::gmma::Major::K>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    const uint32_t* four = a + 4 * step;
    detail::Issue<Instruction>(result, step > 0, four[0], four[1], four[2], four[3],
                               b.Channels(step));
  }
  cute::warpgroup_commit_batch();
}

// The same for 64 columns, with `a` in shared memory.
template <typename Left, typename Right>
DSV_DEVICE void StartDotProducts(float (&result)[32], Left a, Right b)
  requires std::is_class_v<Left>
{
  using detail::gmma::Major;
  using Instruction = detail::gmma::MMA_64x64x16_F32BF16BF16_SS<Major::K, Major::K>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    detail::Issue<Instruction>(result, step > 0, a.Channels(step), b.Channels(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sum += weights rows.
template <int kSize, typename Operand>
DSV_DEVICE void StartWeightedSum(float (&sum)[kDim / 2], uint32_t (&weights)[kSize], Operand rows) {
  using Instruction = detail::FromRegisters<kDim, detail::gmma::Major::MN>;
  Pin(weights);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSize / 4; ++step) {
    const uint32_t* four = weights + 4 * step;
    detail::Issue<Instruction>(sum, true, four[0], four[1], four[2], four[3], rows.Rows(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sum = weights^T rows.
template <int kRows, typename Operand>
DSV_DEVICE void StartTransposedSum(float (&sum)[kDim / 2], Operand weights, Operand rows) {
  using detail::gmma::Major;
  using Instruction = detail::gmma::MMA_64x128x16_F32BF16BF16_SS<Major::MN, Major::MN>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step)
    detail::Issue<Instruction>(sum, step > 0, weights.Rows(step), rows.Rows(step));
  cute::warpgroup_commit_batch();
}

}  // namespace dsv::kernels::cuda::hopper
