#include "attention/sparsity/selecting/token_order.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <span>
#include <vector>

#include "kernels/selection.h"

namespace dsv::sparsity {
namespace {

constexpr size_t kLargestGroup = 256;

using Position = std::array<int64_t, 3>;

// Returns the axis along which the positions have the largest variance, or the first in a tie.
// Unlike max - min, the variance barely changes if a few tokens stick out at the region's edge.
int WidestAxis(std::span<const Position> region) {
  std::array<int64_t, 3> sum{};
  std::array<int64_t, 3> squares{};
  for (const Position& position : region) {
    for (int axis = 0; axis < 3; ++axis) {
      sum[axis] += position[axis];
      squares[axis] += position[axis] * position[axis];
    }
  }
  std::array<__int128, 3> spread{};
  for (int axis = 0; axis < 3; ++axis) {
    spread[axis] = static_cast<__int128>(squares[axis]) * region.size() -
                   static_cast<__int128>(sum[axis]) * sum[axis];
  }
  return static_cast<int>(std::ranges::max_element(spread) - spread.begin());
}

// Orders a region of the video by recursively splitting it in two along its widest axis. Splits are
// at multiples of kLargestGroup tokens, or at powers of two in smaller regions. So query groups of
// any size line up with the regions, and only the clip's last group can be short.
void Bisect(std::span<Position> region) {
  if (region.size() <= kernels::kQueryRun) {
    std::ranges::sort(region);
    return;
  }
  const size_t unit = std::min(kLargestGroup, std::bit_floor(region.size() - 1));
  const size_t cut = (region.size() + unit - 1) / unit / 2 * unit;
  const int axis = WidestAxis(region);
  std::ranges::nth_element(region, region.begin() + static_cast<ptrdiff_t>(cut),
                           [axis](const Position& a, const Position& b) {
                             return a[axis] != b[axis] ? a[axis] < b[axis] : a < b;
                           });
  Bisect(region.first(cut));
  Bisect(region.subspan(cut));
}

}  // namespace

at::Tensor TokenPositions(const TokenGrid& grid) {
  TORCH_CHECK(grid.frames > 0 && grid.height > 0 && grid.width > 0, "the token grid is ",
              grid.frames, "x", grid.height, "x", grid.width, "; every size must be positive");
  std::vector<Position> positions;
  positions.reserve(grid.tokens());
  for (int64_t frame = 0; frame < grid.frames; ++frame) {
    for (int64_t row = 0; row < grid.height; ++row) {
      for (int64_t column = 0; column < grid.width; ++column) {
        positions.push_back({frame, row, column});
      }
    }
  }
  Bisect(positions);
  return at::from_blob(positions.data(), {grid.tokens(), 3}, at::kLong).clone();
}

at::Tensor TokenOrder(const TokenGrid& grid) {
  const at::Tensor strides = at::tensor({grid.height * grid.width, grid.width, int64_t{1}});
  return (TokenPositions(grid) * strides).sum(1);
}

at::Tensor TokenOrder(const mask::Mask& video) {
  std::map<TokenGrid, at::Tensor> known;
  std::vector<at::Tensor> orders;
  for (const mask::Segment& segment : video.segments()) {
    at::Tensor& order = known[segment.grid];
    if (!order.defined()) order = TokenOrder(segment.grid);
    orders.push_back(order + segment.tokens.begin);
  }
  return at::cat(orders);
}

}  // namespace dsv::sparsity
