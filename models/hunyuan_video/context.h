// Embeds the tokens that join the video's in self-attention. In order, they come from the image,
// from the strings that the caption puts in quotation marks (glyphs), and from the caption.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "models/layers.h"
#include "models/model.h"

namespace dsv::model {

class ContextEmbedder {
 public:
  ContextEmbedder(const ModelShape& shape, Parameters& parameters);

  std::vector<int64_t> Tokens(const Lengths& lengths) const;
  // Returns [batch, PaddedGlobalTokens, width], padded with zeros.
  at::Tensor operator()(const Inputs& inputs) const;

 private:
  struct RefinerBlock {
    LayerNorm attention_norm, mlp_norm;
    Linear query, key, value, output, mlp_up, mlp_down, gates;
  };

  // These take the inputs of one clip, without padding.
  at::Tensor EmbedImage(const at::Tensor& image) const;
  at::Tensor EmbedGlyphs(const at::Tensor& glyphs) const;
  at::Tensor RefineText(const at::Tensor& text, const at::Tensor& sigma) const;

  const ModelShape& shape_;
  LayerNorm image_norm_in_, image_norm_out_, glyph_norm_;
  Linear image_in_, image_out_, glyph_in_, glyph_middle_, glyph_out_;
  TimeEmbedder time_;
  Linear pooled_in_, pooled_out_, text_in_;
  std::vector<RefinerBlock> refiner_;
  const Parameter* kinds_;
};

}  // namespace dsv::model
