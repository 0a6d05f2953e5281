// Sums the keys' and values' gradients in fp16, which halves the bytes of the backward pass's
// atomic adds. fp16 has three more significant bits than the final bf16 result, but its range is
// narrow, so each head's sums are scaled by powers of two.
//
// A value's gradient is a weighted sum of the output's gradients, with weights of at most 1. The
// sum of their magnitudes bounds it, so it never overflows. A key's gradient also has a query and a
// value as factors, whose typical magnitudes are estimated from a sample. If the estimate is too
// low, the sum saturates.

#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/attention_math.cuh"

namespace dsv::kernels::cuda {

inline constexpr float kLargestHalf = 65504;
// Each query group samples this many of its queries, and this many of the values that it reads.
inline constexpr int kSampledRows = 8;

// The factors by which gradients are multiplied before they are added to a head's sums.
struct SumScales {
  float key, value;

  static DSV_DEVICE SumScales Of(const AttentionProblem& problem, const GradientBuffers& gradients,
                                 int batch, int head) {
    if (gradients.bounds == nullptr) return {1, 1};
    const GradientBounds bounds = gradients.bounds[HeadIndex(problem, batch, head)];
    const float rows = kSampledRows * problem.groups;
    const float value_norm = sqrtf(bounds.value_squares / rows);
    const float query_size = sqrtf(bounds.query_squares / (rows * problem.dim));
    return {ScaleFor(bounds.upstream * value_norm * query_size), ScaleFor(bounds.upstream)};
  }

 private:
  // Returns the power of two that takes `bound` to between 2^14 and 2^15.
  static DSV_DEVICE float ScaleFor(float bound) {
    const int exponent = (__float_as_int(bound) >> 23 & 0xff) - 127;
    return __int_as_float((127 + min(100, max(-100, 14 - exponent))) << 23);
  }
};

// Returns word `index` of the 16 bytes that a lane adds at once, from its accumulator's values for
// one row. fp32 sums are not scaled.
template <typename Sum>
DSV_DEVICE uint32_t WordOfSum(const float* values, int index, float scale) {
  if constexpr (std::is_same_v<Sum, float>) {
    return __float_as_uint(values[index / 2 * 4 + index % 2]);
  } else {
    uint32_t word;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
        : "=r"(word)
        : "f"(values[4 * index + 1] * scale), "f"(values[4 * index] * scale));
    return word;
  }
}

template <typename Sum>
DSV_DEVICE void AddWords(char* to, const uint32_t (&words)[4]) {
  if constexpr (std::is_same_v<Sum, float>) {
    AddFour(reinterpret_cast<float*>(to), {__uint_as_float(words[0]), __uint_as_float(words[1]),
                                           __uint_as_float(words[2]), __uint_as_float(words[3])});
  } else {
#if __CUDA_ARCH__ >= 900  // Earlier GPUs always sum in fp32.
    asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
#endif
  }
}

}  // namespace dsv::kernels::cuda
