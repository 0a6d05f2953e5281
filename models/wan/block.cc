#include "models/wan/block.h"

#include <ATen/ATen.h>

#include <cmath>

#include "kernels/block_ops.h"

namespace dsv::model::wan {
namespace {

enum Row { kAttentionShift, kAttentionScale, kAttentionGate, kMlpShift, kMlpScale, kMlpGate };

// All are [batch, tokens, heads, head_dim]. The backward kernels share their work out by keys, of
// which a text has too few to fill a GPU, so long clips are cut into slices that pose as a batch.
at::Tensor AttendToFewKeys(const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& value) {
  // The keys and values stay in the graph, for the tensor-parallel ranks that do have tokens.
  if (query.size(1) == 0) return query + key.narrow(1, 0, 0) + value.narrow(1, 0, 0);
  constexpr int64_t kShortestSlice = 1024;
  constexpr int64_t kEnoughKeys = 1 << 15;
  const int64_t keys = key.numel() / key.size(3);
  int64_t slices = 1;
  while (at::GradMode::is_enabled() && slices * keys < kEnoughKeys &&
         query.size(1) % (2 * slices) == 0 && query.size(1) / (2 * slices) >= kShortestSlice) {
    slices *= 2;
  }
  const auto repeated = [&](const at::Tensor& rows) {
    return slices == 1 ? rows.transpose(1, 2) : rows.transpose(1, 2).repeat_interleave(slices, 0);
  };
  const at::Tensor sliced = query.unflatten(1, {slices, -1}).flatten(0, 1).transpose(1, 2);
  return at::scaled_dot_product_attention(sliced, repeated(key), repeated(value))
      .transpose(1, 2)
      .reshape(query.sizes());
}

}  // namespace

Block::Block(const ModelShape& shape, int64_t index, const BlockOptions& options,
             Parameters& parameters)
    : shape_(shape) {
  LayerFactory layers(parameters, "blocks." + std::to_string(index) + ".", index, options);
  const int64_t width = shape.width();
  table_ =
      layers.AddPrecise("scale_shift_table", {1, 6, width}, {.deviation = 1 / std::sqrt(width)});
  self_ = AddAttention(layers, "attn1");
  cross_norm_ = layers.AddLayerNorm("norm2", width, shape.epsilon);
  cross_ = AddAttention(layers, "attn2");
  if (shape.image_dim > 0) {
    image_ = {.key = layers.AddSplitLinear("attn2.add_k_proj", {width, width}, Split::kOutputs),
              .value = layers.AddSplitLinear("attn2.add_v_proj", {width, width}, Split::kOutputs),
              .key_norm = layers.AddPrecise("attn2.norm_added_k.weight", {width}, {.mean = 1})};
  }
  mlp_up_ = layers.AddSplitLinear("ffn.net.0.proj", {shape.ffn_dim, width}, Split::kOutputs);
  mlp_down_ = layers.AddSplitLinear("ffn.net.2", {width, shape.ffn_dim}, Split::kInputs);
}

Block::Attention Block::AddAttention(LayerFactory& layers, const std::string& name) const {
  const int64_t width = shape_.width();
  return {.query = layers.AddSplitLinear(name + ".to_q", {width, width}, Split::kOutputs),
          .key = layers.AddSplitLinear(name + ".to_k", {width, width}, Split::kOutputs),
          .value = layers.AddSplitLinear(name + ".to_v", {width, width}, Split::kOutputs),
          .output = layers.AddSplitLinear(name + ".to_out.0", {width, width}, Split::kInputs),
          .query_norm = layers.AddPrecise(name + ".norm_q.weight", {width}, {.mean = 1}),
          .key_norm = layers.AddPrecise(name + ".norm_k.weight", {width}, {.mean = 1})};
}

Tensors Block::ModulationRows(const at::Tensor& modulation) const {
  return (modulation + Tracked(*table_).view({6, 1, -1})).unbind(0);
}

at::Tensor Block::SplitHeads(const at::Tensor& x) const {
  return x.unflatten(2, {shape_.heads, shape_.head_dim});
}

at::Tensor Block::NormedHeads(const at::Tensor& x, const Parameter& norm,
                              const at::Tensor& rotation) const {
  return SplitHeads(kernels::RmsNormRope(x, Tracked(norm), rotation, shape_.epsilon));
}

AttentionInputs Block::BeforeAttention(const at::Tensor& x, const at::Tensor& modulation,
                                       const at::Tensor& rotation, int64_t padded) const {
  const Tensors rows = ModulationRows(modulation);
  const kernels::Branch branch = kernels::LayerNormBranch(
      x, rows[kAttentionScale] + 1, rows[kAttentionShift], shape_.epsilon, self_.query.TakesFp8());
  const Tensors projected =
      SplitLinear::Each({self_.query, self_.key, self_.value}, branch, padded);
  return {NormedHeads(projected[0], *self_.query_norm, rotation),
          NormedHeads(projected[1], *self_.key_norm, rotation),
          SplitHeads(projected[2]),
          {branch.residual}};
}

at::Tensor Block::AttendTo(const at::Tensor& context, const Memory& memory,
                           const at::Tensor& query) const {
  const Tensors projected = SplitLinear::EachOfWhole({memory.key, memory.value}, context);
  return AttendToFewKeys(query, NormedHeads(projected[0], *memory.key_norm),
                         SplitHeads(projected[1]));
}

at::Tensor Block::CrossAttention(const at::Tensor& x, const Conditioning& conditioning,
                                 int64_t padded) const {
  if (padded == 0) return x;
  const kernels::Branch branch = cross_norm_.BranchOff(x, cross_.query.TakesFp8());
  const at::Tensor query =
      NormedHeads(SplitLinear::Each({cross_.query}, branch, padded)[0], *cross_.query_norm);
  at::Tensor found =
      AttendTo(conditioning.text, {cross_.key, cross_.value, cross_.key_norm}, query);
  // The image has a softmax of its own.
  if (conditioning.image.defined()) found = found + AttendTo(conditioning.image, image_, query);
  return cross_.output.Add(branch.residual, found.flatten(2), padded);
}

at::Tensor Block::AfterAttention(const at::Tensor& x, const at::Tensor& attended,
                                 const Conditioning& conditioning, OutputUse use,
                                 int64_t padded) const {
  const Tensors rows = ModulationRows(conditioning.modulation);
  const at::Tensor mixed =
      CrossAttention(self_.output.AddGated(x, attended.flatten(2), rows[kAttentionGate], padded),
                     conditioning, padded);
  const kernels::Branch branch = kernels::LayerNormBranch(
      mixed, rows[kMlpScale] + 1, rows[kMlpShift], shape_.epsilon, mlp_up_.TakesFp8());
  return mlp_down_.AddGatedMlp(branch, mlp_up_, rows[kMlpGate], use, padded);
}

}  // namespace dsv::model::wan
