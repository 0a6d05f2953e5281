// Converts between a video and the tokens that the model sees. A cell is one pixel or latent
// position, and a token is a patch of cells.

#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <utility>

#include "attention/sparsity/selecting/token_order.h"
#include "attention/sparsity/token_range.h"
#include "models/presets.h"

namespace dsv::trainer {

// The cells [begin, end) of a clip, along each axis.
struct CellBox {
  ClipShape begin;
  ClipShape end;

  ClipShape size() const {
    return {end.frames - begin.frames, end.height - begin.height, end.width - begin.width};
  }
  // Returns a view of these cells in a [channels, frames, height, width] tensor.
  at::Tensor Of(const at::Tensor& video) const;
};

// A range of a clip's tokens, and the box of cells that contains them. Consecutive tokens lie close
// together in the video, so the box holds little else.
struct TokenShare {
  CellBox cells;
  at::Tensor order;  // Each token's row-major index among the box's tokens.
};

// A token's values are ordered (frame, row, column, channel), as the model's output is, and tokens
// are in sparsity::TokenOrder. CPU tensors only. Not thread-safe: give each thread a copy.
class Patcher {
 public:
  explicit Patcher(const ModelShape& model) : model_(model) {}

  sparsity::TokenGrid Grid(const ClipShape& clip) const;

  // Converts [channels, frames, height, width] to [tokens, patch values]. Each side is cropped to a
  // multiple of the patch size, and a side shorter than one patch repeats its last cell.
  at::Tensor ToTokens(const at::Tensor& video);
  at::Tensor ToVideo(const at::Tensor& tokens, const sparsity::TokenGrid& grid);

  // The result lives as long as the patcher.
  const TokenShare& Share(const ClipShape& clip, sparsity::TokenRange tokens);
  // Returns only the tokens of `share`, given only the cells of its box.
  at::Tensor ToTokens(const at::Tensor& cells, const TokenShare& share) const;

 private:
  at::Tensor RowMajorTokens(at::Tensor video) const;

  ModelShape model_;
  std::map<std::pair<ClipShape, sparsity::TokenRange>, TokenShare> shares_;
};

}  // namespace dsv::trainer
