#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

namespace dsv::sparsity {

// The tokens at indices [begin, end) of a clip, in the order that attention uses (see TokenOrder).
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

}  // namespace dsv::sparsity
