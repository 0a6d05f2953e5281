// Queries and keys whose attention has a known shape, for tests.

#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <cstdint>

#include "attention/sparsity/selecting/token_order.h"

namespace dsv::sparsity {

// fp64 [batch, tokens, heads, dim], in token order.
struct Rows {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor output_gradient;
};

// Each head attends to what lies near its query, or with `mirrored` near the opposite point of the
// clip. Head 0 is diffuse and later heads ever sharper. The structure lives in the first 8
// channels, the same for every seed; the others are noise.
inline Rows StructuredRows(const TokenGrid& grid, int64_t batch, int64_t heads, int64_t dim,
                           uint64_t seed, bool mirrored = false) {
  const at::Tensor frequencies =
      at::tensor({1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.7, 0.7, 0.7}).view({4, 3}) * 3;
  const at::Tensor centred = (TokenPositions(grid).to(at::kDouble) + 0.5) /
                                 at::tensor({grid.frames, grid.height, grid.width}) -
                             0.5;
  const at::Tensor sharpness =
      (at::linspace(0.1, 8, heads, at::kDouble) * std::sqrt(dim)).sqrt().view({heads, 1});
  const auto code = [&](const at::Tensor& positions) {
    const at::Tensor angles = positions.mm(frequencies.t());
    return at::constant_pad_nd(at::cat({angles.cos(), angles.sin()}, 1), {0, dim - 8})
               .unsqueeze(1) *
           sharpness;
  };
  const at::Tensor noise = at::randn({4, batch, grid.tokens(), heads, dim},
                                     at::detail::createCPUGenerator(seed), at::kDouble);
  return {.query = code(centred) + 0.3 * noise[0],
          .key = code(mirrored ? -centred : centred) + 0.3 * noise[1],
          .value = noise[2],
          .output_gradient = noise[3]};
}

// The norm of the difference over that of `expected`; 0 if both are empty.
inline double RelativeError(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return INFINITY;
  const at::Tensor exact = expected.to(at::kCPU, at::kDouble);
  return (actual.to(at::kCPU, at::kDouble) - exact).norm().item<double>() /
         std::max(exact.norm().item<double>(), 1e-30);
}

}  // namespace dsv::sparsity
