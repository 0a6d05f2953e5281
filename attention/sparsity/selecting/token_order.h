// The order in which a clip's tokens pass through the model.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::sparsity {

// A clip's size in tokens.
struct TokenGrid {
  int64_t frames = 1;
  int64_t height = 1;
  int64_t width = 1;

  int64_t tokens() const { return frames * height * width; }
  auto operator<=>(const TokenGrid&) const = default;
};

// int64 [tokens], on the CPU: element i is the row-major (frame, row, column) index of the token
// that goes to place i. Every aligned run of 16, 32, 64, 128 or 256 places is a compact cell, so
// the order does not depend on the group size. Nothing is padded. It sorts, so keep the result.
at::Tensor TokenOrder(const TokenGrid& grid);

// int64 [tokens, 3], on the CPU: the frame, row and column of the token at each place.
at::Tensor TokenPositions(const TokenGrid& grid);

}  // namespace dsv::sparsity
