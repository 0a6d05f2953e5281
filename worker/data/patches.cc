#include "worker/data/patches.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace dsv::trainer {

at::Tensor CellBox::Of(const at::Tensor& video) const {
  return video.slice(1, begin.frames, end.frames)
      .slice(2, begin.height, end.height)
      .slice(3, begin.width, end.width);
}

sparsity::TokenGrid Patcher::Grid(const ClipShape& clip) const {
  const ClipShape grid = TokenGrid(model_, clip);
  return {grid.frames, grid.height, grid.width};
}

const TokenShare& Patcher::Share(const ClipShape& clip, sparsity::TokenRange tokens) {
  TokenShare& share = shares_[{clip, tokens}];
  if (share.order.defined()) return share;
  const at::Tensor positions =
      sparsity::TokenPositions(Grid(clip)).slice(0, tokens.begin, tokens.end);
  share.order = at::zeros({tokens.size()}, at::kLong);
  int64_t axis = 0;
  for (const auto side : {&ClipShape::frames, &ClipShape::height, &ClipShape::width}) {
    const at::Tensor places = positions.select(1, axis);
    // A rank that owns none of a small clip's tokens reads the first token's box.
    const int64_t first = tokens.size() == 0 ? 0 : places.min().item<int64_t>();
    const int64_t last = tokens.size() == 0 ? 0 : places.max().item<int64_t>();
    share.order = share.order * (last + 1 - first) + (places - first);
    const int64_t patch = model_.patch[axis++];
    share.cells.begin.*side = first * patch;
    share.cells.end.*side = std::min((last + 1) * patch, clip.*side);
  }
  return share;
}

at::Tensor Patcher::ToTokens(const at::Tensor& cells, const TokenShare& share) const {
  return RowMajorTokens(cells).index_select(0, share.order);
}

at::Tensor Patcher::ToTokens(const at::Tensor& video) {
  return RowMajorTokens(video).index_select(
      0, sparsity::TokenOrder(Grid({video.size(1), video.size(2), video.size(3)})));
}

at::Tensor Patcher::RowMajorTokens(at::Tensor video) const {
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
      .reshape({grid.tokens(), -1});
}

at::Tensor Patcher::ToVideo(const at::Tensor& tokens, const sparsity::TokenGrid& grid) {
  const auto [frames, rows, columns] = model_.patch;
  return at::empty_like(tokens)
      .index_copy_(0, sparsity::TokenOrder(grid), tokens)
      .reshape({grid.frames, grid.height, grid.width, frames, rows, columns, -1})
      .permute({6, 0, 3, 1, 4, 2, 5})
      .reshape({-1, grid.frames * frames, grid.height * rows, grid.width * columns});
}

}  // namespace dsv::trainer
