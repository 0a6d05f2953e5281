// Attention is more diffuse at some noise levels than at others, and a small clip needs a larger
// fraction of its keys than a large clip. So clips are sorted into kinds, and the fraction of the
// keys that each head attends to is set separately for each kind. A kind is a size class together
// with a band, which is a range of diffusion noise levels.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

namespace dsv::sparsity {

inline constexpr int kNoiseBands = 3;
// This extra band index stands for all bands together, and for a clip whose noise level is unknown.
inline constexpr int kAnyNoise = kNoiseBands;

// Returns the band of `level`, which runs from 0 for a clean clip to 1 for pure noise. The bands
// are narrower near pure noise, where attention changes fastest.
constexpr int NoiseBand(double level) { return level < 0.5 ? 0 : (level < 0.85 ? 1 : 2); }

// Returns the band of levels[index], or kAnyNoise if `levels` is empty.
inline int BandOf(std::span<const double> levels, int64_t index) {
  return levels.empty() ? kAnyNoise : NoiseBand(levels[index]);
}

inline constexpr int kSizeClasses = 6;

// Returns 0 for clips of about `max_tokens`, 1 for clips of about half that size, and so on.
inline int SizeClass(int64_t tokens, int64_t max_tokens) {
  const double halvings = std::log2(static_cast<double>(max_tokens) / std::max<int64_t>(tokens, 1));
  return std::clamp(static_cast<int>(std::lround(halvings)), 0, kSizeClasses - 1);
}

struct ClipKind {
  static constexpr int kCount = kSizeClasses * (kAnyNoise + 1);
  static ClipKind At(int index) { return {index / (kAnyNoise + 1), index % (kAnyNoise + 1)}; }
  int index() const { return size * (kAnyNoise + 1) + band; }

  int size = 0;
  int band = kAnyNoise;
};

}  // namespace dsv::sparsity
