// Small device functions that every architecture's kernels use.
//
// Tensor cores give each warp 16 rows. Lane 4 r + t holds row r (called half h = 0) and row r + 8
// (h = 1). In the j-th set of 8 columns, it holds columns 2 t and 2 t + 1. An fp32 accumulator
// stores that pair at [4 j + 2 h] and [4 j + 2 h + 1], and a bf16 fragment packs it into [2 j + h].
// The four lanes that hold a row are called a quad.

#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <limits>

#include "kernels/cuda/rows.h"

#define DSV_DEVICE __device__ __forceinline__

namespace dsv::kernels::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;
// The initial value of a running maximum. It is finite, so that logits of -inf never give NaN.
inline constexpr float kLowestLogit = -1e30f;

DSV_DEVICE int Lane() { return threadIdx.x % 32; }
DSV_DEVICE int QuadLane() { return threadIdx.x % 4; }

// Tells the compiler that all lanes hold the same value.
DSV_DEVICE int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

DSV_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

DSV_DEVICE char* HeadOf(const Rows& rows, int batch, int head) {
  return rows.data + batch * rows.batch_stride + head * rows.head_stride;
}

DSV_DEVICE char* RowOf(const Rows& rows, int batch, int head, int row) {
  return HeadOf(rows, batch, head) + uint64_t{rows.row_stride} * static_cast<uint32_t>(row);
}

// One head's permutation of rows, from an array [batch, heads, count]. Null means the identity.
class RowOrder {
 public:
  DSV_DEVICE RowOrder(const int* all, int64_t head_index, int count)
      : own_(all == nullptr ? nullptr : all + head_index * count) {}

  DSV_DEVICE int operator[](int index) const {
    return own_ == nullptr ? index : __ldg(own_ + index);
  }

 private:
  const int* own_;
};

DSV_DEVICE float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DSV_DEVICE uint32_t PackPair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

template <int kSize>
DSV_DEVICE void Pack(const float (&values)[2 * kSize], uint32_t (&fragment)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) fragment[i] = PackPair(values[2 * i], values[2 * i + 1]);
}

template <int kSize>
DSV_DEVICE void Unpack(const uint32_t (&fragment)[kSize], float (&values)[2 * kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    values[2 * i] = __uint_as_float(fragment[i] << 16);
    values[2 * i + 1] = __uint_as_float(fragment[i] & 0xffff0000);
  }
}

DSV_DEVICE void Unpack(uint4 packed, float (&values)[8]) {
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
  Unpack(words, values);
}

// Multiplies each of a fragment's two rows by its factor. `to` may take only the first columns.
template <int kSize>
DSV_DEVICE void ScaleRows(const uint32_t* fragment, float2 factors, uint32_t (&to)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const float factor = i % 2 ? factors.y : factors.x;
    to[i] = PackPair(factor * __uint_as_float(fragment[i] << 16),
                     factor * __uint_as_float(fragment[i] & 0xffff0000));
  }
}

DSV_DEVICE float QuadSum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Gives lane t the quad's sum of values[t].
DSV_DEVICE float QuadSums(const float (&values)[4]) {
  const auto exchange = [](float low, float high, int distance) {
    const bool upper = threadIdx.x & distance;
    return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
  };
  return exchange(exchange(values[0], values[1], 1), exchange(values[2], values[3], 1), 2);
}

DSV_DEVICE float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

DSV_DEVICE void PrefetchToL1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}
DSV_DEVICE void PrefetchToL2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Copies 16 bytes to shared memory, asynchronously.
DSV_DEVICE void Copy16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Like Copy16, but if `valid` is false it reads nothing and writes zeros.
DSV_DEVICE void Copy16OrZero(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

DSV_DEVICE void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DSV_DEVICE void EndCopyBatch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the newest kPending batches of copies are still in flight.
template <int kPending>
DSV_DEVICE void WaitForCopyBatches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 bf16 matrices; lanes 8 m to 8 m + 7 name the rows of matrix m.
template <bool kTranspose = false>
DSV_DEVICE void LoadMatrices(uint32_t (&to)[4], uint32_t row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// sum[16 x 8] += a[16 x 16] b[16 x 8], for one warp.
DSV_DEVICE void WarpMma(float* sum, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace dsv::kernels::cuda
