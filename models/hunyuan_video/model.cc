// HunyuanVideo 1.5's transformer. The video and its context (the text and image tokens) are two
// streams with weights of their own, which meet only in self-attention.

#include "models/model.h"

#include <ATen/ATen.h>

#include <array>
#include <string>

#include "kernels/block_ops.h"
#include "models/hunyuan_video/context.h"
#include "models/hunyuan_video/sizes.h"

namespace dsv::model {
namespace {

enum Row { kAttentionShift, kAttentionScale, kAttentionGate, kMlpShift, kMlpScale, kMlpGate };

struct StreamNames {
  std::string modulation, query, key, value, query_norm, key_norm, output, mlp;
};

// One stream's part of a block. `x` may hold no tokens, `time` is [batch, 1, width], and `padded`
// is the most tokens that any rank of the tensor-parallel group holds.
class Stream {
 public:
  Stream(const ModelShape& shape, LayerFactory& layers, const StreamNames& names) : shape_(shape) {
    const int64_t width = shape.width();
    modulation_ =
        layers.AddSplitLinear(names.modulation + ".linear", {6 * width, width}, Split::kOutputs);
    for (const std::string& name : {names.query, names.key, names.value}) {
      projections_.push_back(
          layers.AddSplitLinear("attn." + name, {width, width}, Split::kOutputs));
    }
    for (const std::string& name : {names.query_norm, names.key_norm}) {
      norms_.push_back(
          layers.AddPrecise("attn." + name + ".weight", {shape.head_dim}, {.mean = 1}));
    }
    output_ = layers.AddSplitLinear("attn." + names.output, {width, width}, Split::kInputs);
    mlp_up_ =
        layers.AddSplitLinear(names.mlp + ".net.0.proj", {shape.ffn_dim, width}, Split::kOutputs);
    mlp_down_ = layers.AddSplitLinear(names.mlp + ".net.2", {width, shape.ffn_dim}, Split::kInputs);
  }

  Stream WithoutFp8() const {
    Stream stream = *this;
    for (SplitLinear& layer : stream.projections_) layer = layer.WithoutFp8();
    stream.output_ = output_.WithoutFp8();
    stream.mlp_up_ = mlp_up_.WithoutFp8();
    stream.mlp_down_ = mlp_down_.WithoutFp8();
    return stream;
  }

  AttentionInputs BeforeAttention(const at::Tensor& x, const at::Tensor& time,
                                  const at::Tensor& rotation, int64_t padded) const {
    const Tensors rows = ModulationRows(time, x);
    const kernels::Branch branch =
        kernels::LayerNormBranch(x, rows[kAttentionScale] + 1, rows[kAttentionShift],
                                 shape_.epsilon, projections_[0].TakesFp8());
    Tensors projected = SplitLinear::Each(projections_, branch, padded);
    for (at::Tensor& each : projected) each = each.unflatten(2, {shape_.heads, shape_.head_dim});
    // Each head is normalized separately, so the heads are treated as a batch.
    for (size_t i = 0; i < norms_.size(); ++i) {
      const at::Tensor heads = projected[i].transpose(1, 2).flatten(0, 1);
      projected[i] = kernels::RmsNormRope(heads, Tracked(*norms_[i]), rotation, shape_.epsilon)
                         .unflatten(0, {x.size(0), shape_.heads})
                         .transpose(1, 2);
    }
    return {projected[0], projected[1], projected[2], {branch.residual}};
  }

  at::Tensor AfterAttention(const at::Tensor& x, const at::Tensor& attended, const at::Tensor& time,
                            OutputUse use, int64_t padded) const {
    const Tensors rows = ModulationRows(time, x);
    const at::Tensor mixed = output_.AddGated(x, attended.flatten(2), rows[kAttentionGate], padded);
    const kernels::Branch branch = kernels::LayerNormBranch(
        mixed, rows[kMlpScale] + 1, rows[kMlpShift], shape_.epsilon, mlp_up_.TakesFp8());
    return mlp_down_.AddGatedMlp(branch, mlp_up_, rows[kMlpGate], use, padded);
  }

 private:
  Tensors ModulationRows(const at::Tensor& time, const at::Tensor& x) const {
    const at::Tensor rows =
        SplitLinear::EachOfWhole({modulation_}, time.to(x.dtype()))[0].to(time.dtype());
    return rows.view({x.size(0), 6, -1}).transpose(0, 1).contiguous().unbind(0);
  }

  const ModelShape& shape_;
  SplitLinear modulation_, output_, mlp_up_, mlp_down_;
  std::vector<SplitLinear> projections_;
  std::vector<const Parameter*> norms_;
};

// The two streams are the video and the context. Both read the SiLU of the timestep's embedding.
class HunyuanVideo : public Model {
 public:
  HunyuanVideo(const ModelShape& sizes, const BlockOptions& options)
      : Model(sizes), context_(shape(), parameters()) {
    const int64_t width = sizes.width();
    LayerFactory layers(parameters(), "");
    patches_ =
        layers.AddLinear("x_embedder.proj", {width, sizes.channels + sizes.condition_channels,
                                             sizes.patch[0], sizes.patch[1], sizes.patch[2]});
    time_ = layers.AddTimeEmbedder("time_embed.timestep_embedder", kTimeFeatures, width);
    head_modulation_ =
        layers.AddLinear("norm_out.linear", {2 * width, width}, 1, ParameterKind::kPrecise);
    head_ = layers.AddLinear("proj_out", {sizes.patch_values(), width}, 0);
    for (int64_t index = 0; index < sizes.blocks; ++index) {
      LayerFactory block(parameters(), "transformer_blocks." + std::to_string(index) + ".", index,
                         options);
      // The context has too few tokens to gain from FP8.
      blocks_.push_back(
          {Stream(shape(), block,
                  {"norm1", "to_q", "to_k", "to_v", "norm_q", "norm_k", "to_out.0", "ff"}),
           Stream(shape(), block,
                  {"norm1_context", "add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q",
                   "norm_added_k", "to_add_out", "ff_context"})
               .WithoutFp8()});
    }
  }

  std::vector<int64_t> GlobalTokens(const Lengths& lengths) const override {
    return context_.Tokens(lengths);
  }

  at::Tensor Rotation(const at::Tensor& positions) const override {
    const auto pairs = [&](const char* axis) { return shape().own_size(axis) / 2; };
    return RotaryTable(positions, {pairs("rope_time"), pairs("rope_height"), pairs("rope_width")},
                       shape().own.at("rope_base"));
  }

  Activations Embed(const Inputs& inputs, const Positions& positions) const override {
    const at::Tensor& patches = inputs.patches;
    const int64_t cells = shape().patch_cells();
    const at::Tensor condition = shape().image_to_video
                                     ? inputs.named.at(kConditionInput)
                                     : patches.new_zeros({patches.size(0), patches.size(1),
                                                          cells * shape().condition_channels});
    // The refiner attends over all the text, so every rank embeds all of it and keeps its part.
    const at::Tensor context =
        context_(inputs).slice(1, positions.global_begin, positions.global_end).contiguous();
    return {{patches_(ChannelsFirst({patches, condition}, cells)), context},
            {at::silu(time_(inputs.sigma))}};
  }

  AttentionInputs BeforeAttention(int64_t block, const Activations& x,
                                  const Positions& positions) const override {
    const auto& [video, context] = blocks_[block];
    const AttentionInputs own = video.BeforeAttention(x.streams[0], x.shared[0], positions.rotation,
                                                      positions.padded.video);
    const AttentionInputs global = context.BeforeAttention(
        x.streams[1], x.shared[0], /*rotation=*/{}, positions.padded.global);
    const auto joint = [](at::TensorList parts) { return at::cat(parts, 1).contiguous(); };
    return {joint({own.query, global.query}),
            joint({own.key, global.key}),
            joint({own.value, global.value}),
            {own.residuals[0], global.residuals[0]}};
  }

  Tensors AfterAttention(int64_t block, const Activations& x, const at::Tensor& attended,
                         const Positions& positions, OutputUse use) const override {
    Tensors streams = attended.split_with_sizes({x.streams[0].size(1), x.streams[1].size(1)}, 1);
    const std::array padded = {positions.padded.video, positions.padded.global};
    for (size_t i = 0; i < streams.size(); ++i) {
      streams[i] =
          blocks_[block][i].AfterAttention(x.streams[i], streams[i], x.shared[0], use, padded[i]);
    }
    return streams;
  }

  at::Tensor Head(const Activations& x, const Positions& /*positions*/) const override {
    const Tensors rows = head_modulation_(x.shared[0]).squeeze(1).chunk(2, 1);
    const at::Tensor by_channel = head_(kernels::ModulatedLayerNorm(
        x.streams[0], /*gain=*/rows[0] + 1, /*shift=*/rows[1].contiguous(), shape().epsilon));
    return by_channel.unflatten(2, {shape().channels, shape().patch_cells()})
        .transpose(2, 3)
        .flatten(2);
  }

 private:
  ContextEmbedder context_;
  Linear patches_, head_modulation_, head_;
  TimeEmbedder time_;
  std::vector<std::array<Stream, 2>> blocks_;
};

}  // namespace

std::unique_ptr<Model> MakeHunyuanVideo(const ModelShape& shape, const BlockOptions& options) {
  return std::make_unique<HunyuanVideo>(shape, options);
}

}  // namespace dsv::model
