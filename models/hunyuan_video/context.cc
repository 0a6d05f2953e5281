#include "models/hunyuan_video/context.h"

#include <ATen/ATen.h>

#include <string>

#include "models/hunyuan_video/sizes.h"

namespace dsv::model {
namespace {

// The rows of `cond_type_embed`.
enum Kind { kText, kGlyphs, kImage };

constexpr double kProjectionEpsilon = 1e-5;

}  // namespace

ContextEmbedder::ContextEmbedder(const ModelShape& shape, Parameters& parameters) : shape_(shape) {
  const int64_t width = shape.width();
  LayerFactory image(parameters, "image_embedder.");
  image_norm_in_ = image.AddLayerNorm("norm_in", shape.image_dim, kProjectionEpsilon);
  image_in_ = image.AddLinear("linear_1", {shape.image_dim, shape.image_dim});
  image_out_ = image.AddLinear("linear_2", {width, shape.image_dim});
  image_norm_out_ = image.AddLayerNorm("norm_out", width, kProjectionEpsilon);

  LayerFactory glyphs(parameters, "context_embedder_2.");
  const int64_t glyph_dim = shape.own_size("glyph_dim");
  glyph_norm_ = glyphs.AddLayerNorm("norm", glyph_dim, kProjectionEpsilon);
  glyph_in_ = glyphs.AddLinear("linear_1", {kGlyphHidden, glyph_dim});
  glyph_middle_ = glyphs.AddLinear("linear_2", {kGlyphHidden, kGlyphHidden});
  glyph_out_ = glyphs.AddLinear("linear_3", {width, kGlyphHidden});

  LayerFactory text(parameters, "context_embedder.");
  time_ = text.AddTimeEmbedder("time_text_embed.timestep_embedder", kTimeFeatures, width);
  pooled_in_ = text.AddLinear("time_text_embed.text_embedder.linear_1", {width, shape.text_dim});
  pooled_out_ = text.AddLinear("time_text_embed.text_embedder.linear_2", {width, width});
  text_in_ = text.AddLinear("proj_in", {width, shape.text_dim});
  for (int64_t index = 0; index < shape.own_size("refiner_blocks"); ++index) {
    LayerFactory block(
        parameters, "context_embedder.token_refiner.refiner_blocks." + std::to_string(index) + ".");
    refiner_.push_back(
        {.attention_norm = block.AddLayerNorm("norm1", width, shape.epsilon),
         .mlp_norm = block.AddLayerNorm("norm2", width, shape.epsilon),
         .query = block.AddLinear("attn.to_q", {width, width}),
         .key = block.AddLinear("attn.to_k", {width, width}),
         .value = block.AddLinear("attn.to_v", {width, width}),
         .output = block.AddLinear("attn.to_out.0", {width, width}),
         .mlp_up = block.AddLinear("ff.net.0.proj", {kRefinerMlpRatio * width, width}),
         .mlp_down = block.AddLinear("ff.net.2", {width, kRefinerMlpRatio * width}),
         .gates = block.AddLinear("norm_out.linear", {2 * width, width})});
  }
  kinds_ = LayerFactory(parameters, "").AddPrecise("cond_type_embed.weight", {3, width}, {});
}

std::vector<int64_t> ContextEmbedder::Tokens(const Lengths& lengths) const {
  std::vector<int64_t> tokens = lengths.at(kTextInput);
  for (size_t clip = 0; clip < tokens.size(); ++clip) {
    if (lengths.contains(kGlyphInput)) tokens[clip] += lengths.at(kGlyphInput)[clip];
    if (shape_.image_to_video) tokens[clip] += lengths.at(kImageInput)[clip];
  }
  return tokens;
}

at::Tensor ContextEmbedder::EmbedImage(const at::Tensor& image) const {
  return image_norm_out_(image_out_(at::gelu(image_in_(image_norm_in_(image)))));
}

at::Tensor ContextEmbedder::EmbedGlyphs(const at::Tensor& glyphs) const {
  return glyph_out_(at::gelu(glyph_middle_(at::gelu(glyph_in_(glyph_norm_(glyphs))))));
}

at::Tensor ContextEmbedder::RefineText(const at::Tensor& text, const at::Tensor& sigma) const {
  const at::Tensor time = time_(sigma);
  const at::Tensor pooled = text.mean(1, /*keepdim=*/true, time.scalar_type()).to(text.dtype());
  const at::Tensor summary =
      at::silu(time + pooled_out_(at::silu(pooled_in_(pooled)))).to(text.dtype());
  at::Tensor x = text_in_(text);
  for (const RefinerBlock& block : refiner_) {
    const Tensors gates = block.gates(summary).chunk(2, 2);
    Tensors heads = Linear::Each({block.query, block.key, block.value}, block.attention_norm(x));
    for (at::Tensor& each : heads) each = each.unflatten(2, {shape_.heads, -1}).transpose(1, 2);
    // This avoids cuDNN, whose planning for each new length takes far longer than the attention.
    const at::Tensor attended =
        std::get<0>(at::_scaled_dot_product_attention_math(heads[0], heads[1], heads[2]));
    x = x + gates[0] * block.output(attended.transpose(1, 2).flatten(2));
    x = x + gates[1] * block.mlp_down(at::silu(block.mlp_up(block.mlp_norm(x))));
  }
  return x;
}

at::Tensor ContextEmbedder::operator()(const Inputs& inputs) const {
  const std::vector<int64_t> lengths = Tokens(inputs.lengths);
  const int64_t padded = PaddedGlobalTokens(lengths);
  const at::Tensor kinds = Tracked(*kinds_);
  Tensors clips;
  for (int64_t clip = 0; clip < std::ssize(lengths); ++clip) {
    const auto unpadded = [&](const char* name) {
      return inputs.named.at(name).narrow(0, clip, 1).narrow(1, 0, inputs.lengths.at(name)[clip]);
    };
    Tensors parts;
    const auto add = [&](const at::Tensor& tokens, Kind kind) {
      parts.push_back((tokens + kinds[kind]).to(tokens.dtype()));
    };
    if (shape_.image_to_video) {
      add(EmbedImage(inputs.named.at(kImageInput).narrow(0, clip, 1)), kImage);
    }
    if (inputs.lengths.contains(kGlyphInput) && inputs.lengths.at(kGlyphInput)[clip] > 0) {
      add(EmbedGlyphs(unpadded(kGlyphInput)), kGlyphs);
    }
    add(RefineText(unpadded(kTextInput), inputs.sigma.narrow(0, clip, 1)), kText);
    clips.push_back(at::constant_pad_nd(at::cat(parts, 1), {0, 0, 0, padded - lengths[clip]}));
  }
  return at::cat(clips);
}

}  // namespace dsv::model
