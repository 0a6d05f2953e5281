#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

namespace dsv::mask {

// A clip's size in tokens along each axis.
struct TokenGrid {
  int64_t frames = 1;
  int64_t height = 1;
  int64_t width = 1;

  int64_t tokens() const { return frames * height * width; }
  auto operator<=>(const TokenGrid&) const = default;
};

// The tokens at indices [begin, end) of a sequence. The indices refer to the order that attention
// uses (see sparsity::TokenOrder), which differs from the model's order.
struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  TokenRange Intersect(TokenRange other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
  auto operator<=>(const TokenRange&) const = default;
};

}  // namespace dsv::mask
