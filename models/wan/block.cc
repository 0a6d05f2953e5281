#include "models/wan/block.h"

#include <ATen/ATen.h>

#include <cmath>
#include <vector>

#include "kernels/block_ops.h"

namespace dsv::model {
namespace {

enum Row { kAttentionShift, kAttentionScale, kAttentionGate, kMlpShift, kMlpScale, kMlpGate };

// [batch, tokens, heads, head_dim] in and out. The backward kernels share their work out by keys,
// of which a text has too few to fill a GPU, so long clips are cut into slices that pose as a
// batch.
at::Tensor AttendToText(const at::Tensor& query, const TextMemory& text) {
  constexpr int64_t kShortestSlice = 1024;
  constexpr int64_t kEnoughKeys = 1 << 15;
  const int64_t keys = text.key.numel() / text.key.size(3);
  int64_t slices = 1;
  while (slices * keys < kEnoughKeys && query.size(1) % (2 * slices) == 0 &&
         query.size(1) / (2 * slices) >= kShortestSlice) {
    slices *= 2;
  }
  const auto repeated = [&](const at::Tensor& rows) {
    return slices == 1 ? rows : rows.repeat_interleave(slices, 0);
  };
  const at::Tensor sliced = query.unflatten(1, {slices, -1}).flatten(0, 1).transpose(1, 2);
  return at::scaled_dot_product_attention(sliced, repeated(text.key), repeated(text.value))
      .transpose(1, 2)
      .reshape(query.sizes());
}

}  // namespace

Block::Block(const ModelShape& shape, int64_t index, LoraOptions lora, Parameters& parameters)
    : shape_(shape) {
  LayerFactory layers(parameters, "blocks." + std::to_string(index) + ".", index, lora);
  const int64_t width = shape.width();
  table_ =
      layers.AddPrecise("scale_shift_table", {1, 6, width}, {.deviation = 1 / std::sqrt(width)});
  self_ = AddAttention(layers, "attn1");
  cross_norm_weight_ = layers.AddPrecise("norm2.weight", {width}, {.mean = 1});
  cross_norm_bias_ = layers.AddPrecise("norm2.bias", {width}, {});
  cross_ = AddAttention(layers, "attn2");
  mlp_up_ = layers.AddLinear("ffn.net.0.proj", {shape.ffn_dim, width});
  mlp_down_ = layers.AddLinear("ffn.net.2", {width, shape.ffn_dim});
}

Block::Attention Block::AddAttention(LayerFactory& layers, const std::string& name) const {
  const int64_t width = shape_.width();
  return {.query = layers.AddLinear(name + ".to_q", {width, width}),
          .key = layers.AddLinear(name + ".to_k", {width, width}),
          .value = layers.AddLinear(name + ".to_v", {width, width}),
          .output = layers.AddLinear(name + ".to_out.0", {width, width}),
          .query_norm = layers.AddPrecise(name + ".norm_q.weight", {width}, {.mean = 1}),
          .key_norm = layers.AddPrecise(name + ".norm_k.weight", {width}, {.mean = 1})};
}

std::vector<at::Tensor> Block::ModulationRows(const Conditioning& conditioning) const {
  return (conditioning.modulation + Tracked(*table_).view({6, 1, -1})).unbind(0);
}

at::Tensor Block::SplitHeads(const at::Tensor& x) const {
  return x.unflatten(2, {shape_.heads, shape_.head_dim});
}

at::Tensor Block::NormedHeads(const at::Tensor& x, const Parameter& norm,
                              const at::Tensor& rotation) const {
  return SplitHeads(kernels::RmsNormRope(x, Tracked(norm), rotation, shape_.epsilon));
}

TextMemory Block::EncodeText(const Conditioning& conditioning) const {
  const std::vector<at::Tensor> rows = ApplyEach({cross_.key, cross_.value}, conditioning.text);
  return {.key = NormedHeads(rows[0], *cross_.key_norm).transpose(1, 2),
          .value = SplitHeads(rows[1]).transpose(1, 2)};
}

AttentionInputs Block::BeforeAttention(const at::Tensor& x,
                                       const Conditioning& conditioning) const {
  const std::vector<at::Tensor> modulation = ModulationRows(conditioning);
  const std::vector<at::Tensor> rows =
      ApplyEach({self_.query, self_.key, self_.value},
                kernels::ModulatedLayerNorm(x, modulation[kAttentionScale] + 1,
                                            modulation[kAttentionShift], shape_.epsilon));
  return {.query = NormedHeads(rows[0], *self_.query_norm, conditioning.rotation),
          .key = NormedHeads(rows[1], *self_.key_norm, conditioning.rotation),
          .value = SplitHeads(rows[2])};
}

at::Tensor Block::CrossAttention(const at::Tensor& x, const TextMemory& text) const {
  if (x.size(1) == 0) return x;
  const auto for_each_clip = [&](const Parameter& row) {
    return Tracked(row).expand({x.size(0), -1}).contiguous();
  };
  const at::Tensor normed = kernels::ModulatedLayerNorm(
      x, for_each_clip(*cross_norm_weight_), for_each_clip(*cross_norm_bias_), shape_.epsilon);
  const at::Tensor query = NormedHeads(Apply(cross_.query, normed), *cross_.query_norm);
  return x + Apply(cross_.output, AttendToText(query, text).flatten(2));
}

at::Tensor Block::AfterAttention(const at::Tensor& x, const at::Tensor& attended,
                                 const TextMemory& text, const Conditioning& conditioning,
                                 OutputUse use) const {
  const std::vector<at::Tensor> modulation = ModulationRows(conditioning);
  const at::Tensor mixed = CrossAttention(
      AddGated(x, self_.output, attended.flatten(2), modulation[kAttentionGate]), text);
  const at::Tensor normed = kernels::ModulatedLayerNorm(mixed, modulation[kMlpScale] + 1,
                                                        modulation[kMlpShift], shape_.epsilon);
  return AddGatedMlp(mixed, mlp_up_, mlp_down_, normed, modulation[kMlpGate], use);
}

}  // namespace dsv::model
