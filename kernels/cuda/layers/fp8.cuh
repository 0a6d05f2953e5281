// Rounds a row to FP8 in pieces of eight bf16 values. Sharing this code makes all kernels agree.

#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/device.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {

// A row's range is its largest magnitude. This widens `range` to hold the piece.
DSV_DEVICE float RangeWith(const uint4& piece, float range = kLeastRange) {
  float values[8];
  Unpack(piece, values);
  for (const float value : values) range = fmaxf(range, fabsf(value));
  return range;
}

// Positive floats sort like their bit patterns, so an integer maximum works.
DSV_DEVICE float WarpRange(float range) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(range)));
}

DSV_DEVICE float Fp8Scale(float range) { return range / kLargestFp8; }

DSV_DEVICE uint2 ToFp8(const uint4& piece, float range) {
  float values[8];
  Unpack(piece, values);
  const float factor = __fdividef(kLargestFp8, range);
  const auto four = [&](const float* from) {
    return __nv_fp8x4_e4m3(
               float4{from[0] * factor, from[1] * factor, from[2] * factor, from[3] * factor})
        .__x;
  };
  return {four(values), four(values + 4)};
}

}  // namespace dsv::kernels::cuda
