#include "models/wan/model.h"

#include <ATen/ATen.h>

#include <cmath>

#include "kernels/block_ops.h"

namespace dsv::model {
namespace {

constexpr double kLongestPeriod = 10000;
constexpr double kTimesteps = 1000;

// [rows] to [rows, count]: each row's value times `count` geometrically falling frequencies.
at::Tensor Angles(const at::Tensor& values, int64_t count) {
  const at::Tensor exponents = at::arange(count, values.options()) / count;
  return values.unsqueeze(1) * (exponents * -std::log(kLongestPeriod)).exp();
}

// A first layer learns only if its input asks for a gradient.
at::Tensor AsInputOf(const Linear& layer, const at::Tensor& input) {
  return input.detach().requires_grad_(layer.weight->gradient.defined());
}

}  // namespace

Wan::Wan(const ModelShape& shape, LoraOptions lora) : shape_(shape) {
  constexpr ParameterKind kPrecise = ParameterKind::kPrecise;
  const int64_t width = shape.width();
  LayerFactory layers(parameters_, "", Parameter::kWholePass);
  LayerFactory condition(parameters_, "condition_embedder.", Parameter::kWholePass);
  patches_ = layers.AddLinear(
      "patch_embedding", {width, shape.channels, shape.patch[0], shape.patch[1], shape.patch[2]});
  text_in_ = condition.AddLinear("text_embedder.linear_1", {width, shape.text_dim});
  text_out_ = condition.AddLinear("text_embedder.linear_2", {width, width}, 0.5);
  time_in_ =
      condition.AddLinear("time_embedder.linear_1", {width, shape.time_features}, 0.5, kPrecise);
  time_out_ = condition.AddLinear("time_embedder.linear_2", {width, width}, 0.5, kPrecise);
  modulation_ = condition.AddLinear("time_proj", {6 * width, width}, 1, kPrecise);
  head_table_ =
      layers.AddPrecise("scale_shift_table", {1, 2, width}, {.deviation = 1 / std::sqrt(width)});
  head_ = layers.AddLinear("proj_out", {shape.patch_values(), width}, 0);
  for (int64_t block = 0; block < shape.blocks; ++block) {
    blocks_.emplace_back(shape, block, lora, parameters_);
  }
}

at::Tensor Wan::EmbedPatches(const at::Tensor& patches) const {
  // The convolution's weights put the channel first, where the output puts it last.
  const at::Tensor by_channel =
      patches.unflatten(2, {shape_.patch_values() / shape_.channels, shape_.channels})
          .transpose(2, 3)
          .flatten(2);
  return Apply(patches_, AsInputOf(patches_, by_channel));
}

at::Tensor Wan::EmbedText(const at::Tensor& text) const {
  return Apply(text_out_, at::gelu(Apply(text_in_, AsInputOf(text_in_, text)), "tanh"));
}

at::Tensor Wan::EmbedTime(const at::Tensor& sigma) const {
  const at::Tensor angles = Angles(sigma * kTimesteps, shape_.time_features / 2);
  const at::Tensor features =
      at::cat({angles.cos(), angles.sin()}, 1).to(time_in_.weight->value.dtype()).unsqueeze(1);
  return Apply(time_out_, at::silu(Apply(time_in_, AsInputOf(time_in_, features))));
}

at::Tensor Wan::Modulation(const at::Tensor& time) const {
  return Apply(modulation_, at::silu(time))
      .view({time.size(0), 6, -1})
      .transpose(0, 1)
      .contiguous();
}

at::Tensor Wan::Head(const at::Tensor& x, const at::Tensor& time) const {
  const std::vector<at::Tensor> rows = (Tracked(*head_table_) + time).unbind(1);
  return Apply(head_, kernels::ModulatedLayerNorm(x, /*gain=*/rows[1] + 1,
                                                  /*shift=*/rows[0].contiguous(), shape_.epsilon));
}

at::Tensor Rotation(const at::Tensor& positions, int64_t head_dim) {
  const int64_t side_pairs = head_dim / 6;
  const std::vector<at::Tensor> axes = positions.to(at::kDouble).unbind(1);
  const at::Tensor angles = at::cat({Angles(axes[0], head_dim / 2 - 2 * side_pairs),
                                     Angles(axes[1], side_pairs), Angles(axes[2], side_pairs)},
                                    1);
  return at::stack({angles.cos(), angles.sin()}, 2);
}

}  // namespace dsv::model
