// Attention is more diffuse at some noise levels than at others, so each band has its own budgets.

#pragma once

namespace dsv::sparsity {

inline constexpr int kNoiseBands = 3;
// Stands for all bands together, and for a clip whose noise level is unknown.
inline constexpr int kAnyNoise = kNoiseBands;

// `level` runs from 0, a clean clip, to 1. Attention changes fastest near pure noise.
constexpr int NoiseBand(double level) { return level < 0.5 ? 0 : (level < 0.85 ? 1 : 2); }

}  // namespace dsv::sparsity
