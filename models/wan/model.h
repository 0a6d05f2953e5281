// The Wan transformer: diffusers' WanTransformer3DModel, for text to video.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "models/layers.h"
#include "models/parameters.h"
#include "models/presets.h"
#include "models/wan/block.h"

namespace dsv::model {

// The layers and their parameters; runner.h takes clips through them.
class Wan {
 public:
  explicit Wan(const ModelShape& shape, LoraOptions lora = {});
  Wan(const Wan&) = delete;
  Wan& operator=(const Wan&) = delete;

  const ModelShape& shape() const { return shape_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }

  // [batch, tokens, patch values] to [batch, tokens, width].
  at::Tensor EmbedPatches(const at::Tensor& patches) const;
  // [batch, text tokens, text width] to [batch, text tokens, width].
  at::Tensor EmbedText(const at::Tensor& text) const;
  // Noise levels, fp64 [batch], to [batch, 1, width].
  at::Tensor EmbedTime(const at::Tensor& sigma) const;
  // The time embedding to Conditioning::modulation.
  at::Tensor Modulation(const at::Tensor& time) const;
  // The last block's output to the predicted flow, [batch, tokens, patch values].
  at::Tensor Head(const at::Tensor& x, const at::Tensor& time) const;

 private:
  ModelShape shape_;
  Parameters parameters_;
  Linear patches_, text_in_, text_out_, time_in_, time_out_, modulation_, head_;
  const Parameter* head_table_;
  std::vector<Block> blocks_;
};

// Conditioning::rotation in fp64, for tokens at `positions`: [tokens, 3] frames, rows and columns.
at::Tensor Rotation(const at::Tensor& positions, int64_t head_dim);

}  // namespace dsv::model
