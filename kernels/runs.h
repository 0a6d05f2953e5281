// Constants that the CUDA kernels share with their CPU implementations.
//
// A group of similar queries attends to one selection of keys. A run is a set of similar queries or
// keys that are consecutive after grouping. The tail approximates the keys that were not selected
// by the means of their runs, and its slope corrects those means (see sparse_attention.h).

#pragma once

#include <algorithm>
#include <cstdint>

namespace dsv::kernels {

// A group is scored from the mean of each run of this many queries.
inline constexpr int64_t kQueryRun = 16;
// The tail has one pseudo-key for each run of this many keys.
inline constexpr int64_t kKeyRun = 64;
// Grouping by content moves a token only within its cell, an aligned run of this many.
inline constexpr int64_t kCell = 8192;

// A query sees at most this many separate spans of keys: its sink frames, its window and itself.
inline constexpr int kMaxVisibleSpans = 3;

// The channels of a query or key that scoring and grouping look at.
inline constexpr int64_t kFeatureRank = 16;

// Grouping rounds features to whole numbers up to this size, unless their range is too small to
// matter.
inline constexpr float kLargestFeature = 127;
inline constexpr float kLeastRange = 1e-30F;
// It refines each pair of clusters this many times. A row within the margin of the boundary between
// the two, counted in standard deviations, belongs partly to both.
inline constexpr int kClusterRounds = 3;
inline constexpr float kClusterMargin = 0.5F;

// Selection normalises a query mean's weights by their total over a sample of the keys, taken at
// this stride. It multiplies that total by 2^kSampleMarginBits, to allow for the other keys.
inline constexpr int kSampleStride = 13;
inline constexpr int kSampleMarginBits = 6;

// A key's score is rounded to a level: the top 16 bits of its fp32 form, minus those of 2^-30. The
// highest level is reserved for the keys at a group's own positions, which are always selected.
inline constexpr int kScoreLevels = 4096;
inline constexpr int kLowestScoreBits = (127 - 30) << 7;

// A row in FP8 is scaled so that its largest value is the largest of e4m3.
inline constexpr float kLargestFp8 = 448;

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// The tail's slope is estimated from every n-th visible key, and this returns n. The sample has
// about 1,024 keys, but between an eighth and a 32nd as many as the queries' own segment. Only the
// sampled keys receive the slope's gradient, so a smaller share would make theirs too noisy. The
// stride is odd, so that it does not fall in step with the halving of the video into cubes.
constexpr int64_t SlopeStride(int64_t visible_keys, int64_t own_segment_keys) {
  const int64_t sample = std::clamp<int64_t>(1024, own_segment_keys / 32, own_segment_keys / 8);
  return visible_keys / std::max<int64_t>(sample, 1) | 1;
}

}  // namespace dsv::kernels
