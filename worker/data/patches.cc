#include "worker/data/patches.h"

#include <ATen/ATen.h>

namespace dsv::trainer {

sparsity::TokenGrid Patcher::Grid(const ClipShape& clip) const {
  const ClipShape grid = TokenGrid(model_, clip);
  return {grid.frames, grid.height, grid.width};
}

const at::Tensor& Patcher::Order(const sparsity::TokenGrid& grid) {
  at::Tensor& order = orders_[grid];
  if (!order.defined()) order = sparsity::TokenOrder(grid);
  return order;
}

at::Tensor Patcher::ToTokens(at::Tensor video) {
  const sparsity::TokenGrid grid = Grid({video.size(1), video.size(2), video.size(3)});
  const auto [frames, rows, columns] = model_.patch;
  const int64_t sides[] = {grid.frames * frames, grid.height * rows, grid.width * columns};
  for (int64_t axis = 1; axis <= 3; ++axis) {
    if (const int64_t side = sides[axis - 1]; side != video.size(axis)) {
      video = video.index_select(axis, at::arange(side).clamp_max(video.size(axis) - 1));
    }
  }
  return video.reshape({-1, grid.frames, frames, grid.height, rows, grid.width, columns})
      .permute({1, 3, 5, 2, 4, 6, 0})
      .reshape({grid.tokens(), -1})
      .index_select(0, Order(grid));
}

at::Tensor Patcher::ToVideo(const at::Tensor& tokens, const sparsity::TokenGrid& grid) {
  const auto [frames, rows, columns] = model_.patch;
  return at::empty_like(tokens)
      .index_copy_(0, Order(grid), tokens)
      .reshape({grid.frames, grid.height, grid.width, frames, rows, columns, -1})
      .permute({6, 0, 3, 1, 4, 2, 5})
      .reshape({-1, grid.frames * frames, grid.height * rows, grid.width * columns});
}

}  // namespace dsv::trainer
