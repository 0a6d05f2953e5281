// The sizes that every HunyuanVideo 1.5 has, whatever its configuration says.

#pragma once

#include <cstdint>

namespace dsv {

inline constexpr int64_t kTimeFeatures = 256;
inline constexpr int64_t kGlyphHidden = 2048;
inline constexpr int64_t kRefinerMlpRatio = 4;

}  // namespace dsv
