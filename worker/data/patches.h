// Between a video and the tokens that the model sees.

#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "attention/sparsity/token_order.h"
#include "models/presets.h"

namespace dsv::trainer {

// A token's values are ordered (frame, row, column, channel), as the model's output is, and tokens
// are in sparsity::TokenOrder. CPU tensors only. Not thread-safe: give each thread a copy.
class Patcher {
 public:
  explicit Patcher(const ModelShape& model) : model_(model) {}

  sparsity::TokenGrid Grid(const ClipShape& clip) const;

  // [channels, frames, height, width] to [tokens, patch values]. The end of a side that patches
  // do not divide is cropped, and a side shorter than one patch repeats its last cell.
  at::Tensor ToTokens(at::Tensor video);
  at::Tensor ToVideo(const at::Tensor& tokens, const sparsity::TokenGrid& grid);

 private:
  const at::Tensor& Order(const sparsity::TokenGrid& grid);

  ModelShape model_;
  std::map<sparsity::TokenGrid, at::Tensor> orders_;
};

}  // namespace dsv::trainer
