// Wan's transformer. Its blocks transform video tokens, and read text and image by cross-attention.

#include "models/model.h"

#include <ATen/ATen.h>

#include <cmath>
#include <functional>
#include <optional>

#include "kernels/block_ops.h"
#include "models/layers.h"

namespace dsv::model {
namespace {

enum Row { kAttentionShift, kAttentionScale, kAttentionGate, kMlpShift, kMlpScale, kMlpGate };

// All tensors are [batch, tokens, heads, head_dim]. The backward kernels parallelize over keys, and
// a text has too few keys to fill a GPU. So a long clip's queries are sliced into a larger batch.
at::Tensor AttendToFewKeys(const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& value) {
  // A rank with no tokens keeps K and V in its graph, so that it joins their backward collectives.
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

// The inputs that all blocks share.
struct Conditioning {
  at::Tensor modulation;  // [6, batch, width]: shift, scale and gate, for attention and the MLP
  at::Tensor text;        // [batch, text tokens, width]
  at::Tensor image;       // [batch, image tokens, width], if the model takes one
};

// `x` is [batch, tokens, width] throughout, and may hold no tokens. Neither half of the block mixes
// tokens. `padded` is the most tokens that any rank of the tensor-parallel group holds.
class Block {
 public:
  Block(const ModelShape& shape, int64_t index, const BlockOptions& options, Parameters& parameters)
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

  AttentionInputs BeforeAttention(const at::Tensor& x, const at::Tensor& modulation,
                                  const at::Tensor& rotation, int64_t padded) const {
    const Tensors rows = ModulationRows(modulation);
    const kernels::Branch branch =
        kernels::LayerNormBranch(x, rows[kAttentionScale] + 1, rows[kAttentionShift],
                                 shape_.epsilon, self_.query.TakesFp8());
    const Tensors projected =
        SplitLinear::Each({self_.query, self_.key, self_.value}, branch, padded);
    return {NormedHeads(projected[0], *self_.query_norm, rotation),
            NormedHeads(projected[1], *self_.key_norm, rotation),
            SplitHeads(projected[2]),
            {branch.residual}};
  }

  at::Tensor AfterAttention(const at::Tensor& x, const at::Tensor& attended,
                            const Conditioning& conditioning, OutputUse use, int64_t padded) const {
    const Tensors rows = ModulationRows(conditioning.modulation);
    const at::Tensor mixed =
        CrossAttention(self_.output.AddGated(x, attended.flatten(2), rows[kAttentionGate], padded),
                       conditioning, padded);
    const kernels::Branch branch = kernels::LayerNormBranch(
        mixed, rows[kMlpScale] + 1, rows[kMlpShift], shape_.epsilon, mlp_up_.TakesFp8());
    return mlp_down_.AddGatedMlp(branch, mlp_up_, rows[kMlpGate], use, padded);
  }

 private:
  struct Memory {
    SplitLinear key, value;
    const Parameter* key_norm = nullptr;
  };
  struct Attention {
    SplitLinear query, key, value, output;
    const Parameter* query_norm = nullptr;
    const Parameter* key_norm = nullptr;
  };

  Attention AddAttention(LayerFactory& layers, const std::string& name) const {
    const int64_t width = shape_.width();
    return {.query = layers.AddSplitLinear(name + ".to_q", {width, width}, Split::kOutputs),
            .key = layers.AddSplitLinear(name + ".to_k", {width, width}, Split::kOutputs),
            .value = layers.AddSplitLinear(name + ".to_v", {width, width}, Split::kOutputs),
            .output = layers.AddSplitLinear(name + ".to_out.0", {width, width}, Split::kInputs),
            .query_norm = layers.AddPrecise(name + ".norm_q.weight", {width}, {.mean = 1}),
            .key_norm = layers.AddPrecise(name + ".norm_k.weight", {width}, {.mean = 1})};
  }

  Tensors ModulationRows(const at::Tensor& modulation) const {
    return (modulation + Tracked(*table_).view({6, 1, -1})).unbind(0);
  }

  at::Tensor SplitHeads(const at::Tensor& x) const {
    return x.unflatten(2, {shape_.heads, shape_.head_dim});
  }

  at::Tensor NormedHeads(const at::Tensor& x, const Parameter& norm,
                         const at::Tensor& rotation = {}) const {
    return SplitHeads(kernels::RmsNormRope(x, Tracked(norm), rotation, shape_.epsilon));
  }

  at::Tensor AttendTo(const at::Tensor& context, const Memory& memory,
                      const at::Tensor& query) const {
    const Tensors projected = SplitLinear::EachOfWhole({memory.key, memory.value}, context);
    return AttendToFewKeys(query, NormedHeads(projected[0], *memory.key_norm),
                           SplitHeads(projected[1]));
  }

  at::Tensor CrossAttention(const at::Tensor& x, const Conditioning& conditioning,
                            int64_t padded) const {
    if (padded == 0) return x;
    const kernels::Branch branch = cross_norm_.BranchOff(x, cross_.query.TakesFp8());
    const at::Tensor query =
        NormedHeads(SplitLinear::Each({cross_.query}, branch, padded)[0], *cross_.query_norm);
    at::Tensor found =
        AttendTo(conditioning.text, {cross_.key, cross_.value, cross_.key_norm}, query);
    // Attention to the image uses a separate softmax from attention to the text.
    if (conditioning.image.defined()) found = found + AttendTo(conditioning.image, image_, query);
    return cross_.output.Add(branch.residual, found.flatten(2), padded);
  }

  const ModelShape& shape_;
  const Parameter* table_;
  Attention self_;
  LayerNorm cross_norm_;
  Attention cross_;
  Memory image_;
  SplitLinear mlp_up_;
  SplitLinear mlp_down_;
};

// Indices into Activations::shared. The last two tensors are defined only if the first frame has a
// noise level of its own.
enum Shared { kText, kImage, kTime, kModulation, kFirstFrameTime, kFirstFrameModulation };

// The inputs of a per-token computation at one noise level. `select` picks that level's tokens.
struct NoiseLevel {
  const at::Tensor& time;
  const at::Tensor& modulation;
  int64_t padded;
  std::function<at::Tensor(const at::Tensor& tokens, int64_t axis)> select;
};

// The fused kernels take one modulation for each clip. If the first frame has its own noise level,
// its few tokens therefore go through `step` a second time, with their own modulation.
Tensors AtEachNoiseLevel(const Tensors& shared, const Positions& positions,
                         const std::function<Tensors(const NoiseLevel&)>& step) {
  Tensors all = step({shared[kTime], shared[kModulation], positions.padded.video,
                      [](const at::Tensor& tokens, int64_t /*axis*/) { return tokens; }});
  const at::Tensor& first = positions.first_frame;
  if (!shared[kFirstFrameTime].defined() || positions.padded.first_frame == 0) return all;
  const Tensors redone = step(
      {shared[kFirstFrameTime], shared[kFirstFrameModulation], positions.padded.first_frame,
       [&](const at::Tensor& tokens, int64_t axis) { return tokens.index_select(axis, first); }});
  for (size_t i = 0; i < all.size(); ++i) all[i] = all[i].index_copy(1, first, redone[i]);
  return all;
}

// Projects CLIP's image tokens to the model's width.
class ImageEmbedder {
 public:
  ImageEmbedder(const ModelShape& shape, Parameters& parameters) {
    constexpr double kEpsilon = 1e-5;
    LayerFactory layers(parameters, "condition_embedder.image_embedder.");
    if (const int64_t positions = shape.own_size("image_positions"); positions > 0) {
      positions_ = layers.AddPrecise("pos_embed", {1, positions, shape.image_dim}, {});
    }
    norm_in_ = layers.AddLayerNorm("norm1", shape.image_dim, kEpsilon);
    in_ = layers.AddLinear("ff.net.0.proj", {shape.image_dim, shape.image_dim});
    out_ = layers.AddLinear("ff.net.2", {shape.width(), shape.image_dim});
    norm_out_ = layers.AddLayerNorm("norm2", shape.width(), kEpsilon);
  }

  at::Tensor operator()(at::Tensor image) const {
    if (positions_ != nullptr) {
      TORCH_CHECK(image.size(1) == positions_->shape[1], "this model takes a first and a last ",
                  "frame, as ", positions_->shape[1], " image tokens, but was given ",
                  image.size(1));
      image = (image + Tracked(*positions_)).to(image.dtype());
    }
    return norm_out_(out_(at::gelu(in_(norm_in_(image)))));
  }

 private:
  const Parameter* positions_ = nullptr;
  LayerNorm norm_in_, norm_out_;
  Linear in_, out_;
};

class Wan : public Model {
 public:
  Wan(const ModelShape& sizes, const BlockOptions& options) : Model(sizes) {
    const int64_t width = sizes.width();
    LayerFactory layers(parameters(), "");
    LayerFactory condition(parameters(), "condition_embedder.");
    patches_ =
        layers.AddLinear("patch_embedding", {width, sizes.channels + sizes.condition_channels,
                                             sizes.patch[0], sizes.patch[1], sizes.patch[2]});
    text_in_ = condition.AddLinear("text_embedder.linear_1", {width, sizes.text_dim});
    text_out_ = condition.AddLinear("text_embedder.linear_2", {width, width}, 0.5);
    time_ = condition.AddTimeEmbedder("time_embedder", sizes.own_size("time_features"), width);
    modulation_ = condition.AddLinear("time_proj", {6 * width, width}, 1, ParameterKind::kPrecise);
    if (sizes.image_dim > 0) image_.emplace(sizes, parameters());
    head_table_ =
        layers.AddPrecise("scale_shift_table", {1, 2, width}, {.deviation = 1 / std::sqrt(width)});
    head_ = layers.AddLinear("proj_out", {sizes.patch_values(), width}, 0);
    for (int64_t block = 0; block < sizes.blocks; ++block) {
      blocks_.emplace_back(shape(), block, options, parameters());
    }
  }

  at::Tensor Rotation(const at::Tensor& positions) const override {
    const int64_t side = shape().head_dim / 6;
    return RotaryTable(positions, {shape().head_dim / 2 - 2 * side, side, side}, /*base=*/10000);
  }

  Activations Embed(const Inputs& inputs, const Positions& /*positions*/) const override {
    Tensors channels = {inputs.patches};
    if (shape().image_to_video) channels.push_back(inputs.named.at(kConditionInput));
    Tensors shared = {text_out_(at::gelu(text_in_(inputs.named.at(kTextInput)), "tanh")),
                      image_ ? (*image_)(inputs.named.at(kImageInput)) : at::Tensor()};
    for (const at::Tensor& sigma : {inputs.sigma, inputs.first_frame_sigma}) {
      const at::Tensor time = sigma.defined() ? time_(sigma) : sigma;
      shared.insert(shared.end(), {time, sigma.defined() ? Modulation(time) : sigma});
    }
    return {{patches_(ChannelsFirst(channels, shape().patch_cells()))}, shared};
  }

  AttentionInputs BeforeAttention(int64_t block, const Activations& x,
                                  const Positions& positions) const override {
    Tensors residuals;
    const Tensors projected = AtEachNoiseLevel(x.shared, positions, [&](const NoiseLevel& level) {
      const AttentionInputs inputs =
          blocks_[block].BeforeAttention(level.select(x.streams[0], 1), level.modulation,
                                         level.select(positions.rotation, 0), level.padded);
      // The first call covers all tokens. A second call would cover only the first frame.
      if (residuals.empty()) residuals = inputs.residuals;
      return Tensors{inputs.query, inputs.key, inputs.value};
    });
    return {projected[0], projected[1], projected[2], residuals};
  }

  Tensors AfterAttention(int64_t block, const Activations& x, const at::Tensor& attended,
                         const Positions& positions, OutputUse use) const override {
    return AtEachNoiseLevel(x.shared, positions, [&](const NoiseLevel& level) {
      return Tensors{blocks_[block].AfterAttention(
          level.select(x.streams[0], 1), level.select(attended, 1),
          {level.modulation, x.shared[kText], x.shared[kImage]}, use, level.padded)};
    });
  }

  at::Tensor Head(const Activations& x, const Positions& positions) const override {
    return AtEachNoiseLevel(x.shared, positions, [&](const NoiseLevel& level) {
      const Tensors rows = (Tracked(*head_table_) + level.time).unbind(1);
      return Tensors{
          head_(kernels::ModulatedLayerNorm(level.select(x.streams[0], 1), /*gain=*/rows[1] + 1,
                                            /*shift=*/rows[0].contiguous(), shape().epsilon))};
    })[0];
  }

 private:
  at::Tensor Modulation(const at::Tensor& time) const {
    return modulation_(at::silu(time)).view({time.size(0), 6, -1}).transpose(0, 1).contiguous();
  }

  Linear patches_, text_in_, text_out_, modulation_, head_;
  TimeEmbedder time_;
  std::optional<ImageEmbedder> image_;
  const Parameter* head_table_;
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<Model> MakeWan(const ModelShape& shape, const BlockOptions& options) {
  return std::make_unique<Wan>(shape, options);
}

}  // namespace dsv::model
