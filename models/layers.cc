#include "models/layers.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/block_ops.h"

namespace dsv::model {
namespace {

constexpr double kLongestTimePeriod = 10000;
constexpr double kTimesteps = 1000;

// Multiplies each value by `count` geometrically decreasing frequencies, giving [rows, count].
at::Tensor Angles(const at::Tensor& values, int64_t count, double base) {
  const at::Tensor exponents = at::arange(count, values.options()) / count;
  return values.unsqueeze(1) * (exponents * -std::log(base)).exp();
}

}  // namespace

kernels::Branch LayerNorm::BranchOff(const at::Tensor& x, bool fp8) const {
  const auto for_each_clip = [&](const Parameter& row) {
    return Tracked(row).expand({x.size(0), -1}).contiguous();
  };
  return kernels::LayerNormBranch(x, for_each_clip(*weight), for_each_clip(*bias), epsilon, fp8);
}

at::Tensor TimeEmbedder::operator()(const at::Tensor& sigma) const {
  const at::Tensor angles = Angles(sigma * kTimesteps, in_weight->shape[1] / 2, kLongestTimePeriod);
  const at::Tensor features = at::cat({angles.cos(), angles.sin()}, 1).to(in_weight->value.dtype());
  return out(at::silu(in(features.unsqueeze(1))));
}

LayerFactory::LayerFactory(Parameters& parameters, std::string prefix, int64_t block,
                           BlockOptions options)
    : parameters_(parameters),
      prefix_(std::move(prefix)),
      block_(block),
      options_(std::move(options)) {}

const Parameter* LayerFactory::Add(const std::string& name, std::vector<int64_t> shape,
                                   Initial initial, ParameterKind kind, Split split) {
  const int64_t block = kind == ParameterKind::kPrecise ? Parameter::kWholePass : block_;
  parameters_.push_back({prefix_ + name, std::move(shape), initial, kind, block, split});
  return &parameters_.back();
}

const Parameter* LayerFactory::AddPrecise(const std::string& name, std::vector<int64_t> shape,
                                          Initial initial) {
  return Add(name, std::move(shape), initial, ParameterKind::kPrecise);
}

Linear LayerFactory::AddPart(const std::string& name, const std::vector<int64_t>& shape,
                             double gain, ParameterKind kind, Split split) {
  const int64_t outputs = shape[0];
  const int64_t inputs = c10::multiply_integers(shape) / outputs;
  const Split of_outputs = split == Split::kOutputs ? split : Split::kNone;
  const Split of_inputs = split == Split::kInputs ? split : Split::kNone;
  const Initial xavier{.deviation = gain * std::sqrt(2.0 / (inputs + outputs))};
  const Parameter* weight = Add(name + ".weight", shape, xavier, kind, split);
  const Parameter* bias = Add(name + ".bias", {outputs}, {}, kind, of_outputs);
  // The ranks' products are summed, so only one of them adds the bias.
  if (split == Split::kInputs && options_.tensor_group->rank() > 0) bias = nullptr;

  const LoraOptions& lora = options_.lora;
  Adapter adapter{.scale = lora.scale};
  if (lora.rank > 0 && std::ranges::count(lora.layers, name) > 0) {
    // As in PEFT, B starts at zero, so a new LoRA does not change the layer's output.
    adapter.a =
        Add(name + kLoraA, {lora.rank, inputs}, {.deviation = std::sqrt(1.0 / (3 * inputs))},
            ParameterKind::kAdapter, of_inputs);
    adapter.b = Add(name + kLoraB, {outputs, lora.rank}, {}, ParameterKind::kAdapter, of_outputs);
  }
  return {weight, bias, adapter};
}

Linear LayerFactory::AddLinear(const std::string& name, const std::vector<int64_t>& shape,
                               double gain, ParameterKind kind) {
  return AddPart(name, shape, gain, kind, Split::kNone);
}

SplitLinear LayerFactory::AddSplitLinear(const std::string& name, const std::vector<int64_t>& shape,
                                         Split split) {
  const TensorGroup* group = options_.tensor_group;
  return {AddPart(name, shape, 1, ParameterKind::kCompute, group != nullptr ? split : Split::kNone),
          group};
}

LayerNorm LayerFactory::AddLayerNorm(const std::string& name, int64_t width, double epsilon) {
  return {AddPrecise(name + ".weight", {width}, {.mean = 1}),
          AddPrecise(name + ".bias", {width}, {}), epsilon};
}

TimeEmbedder LayerFactory::AddTimeEmbedder(const std::string& name, int64_t features,
                                           int64_t width) {
  const size_t first = parameters_.size();
  return {AddLinear(name + ".linear_1", {width, features}, 0.5, ParameterKind::kPrecise),
          AddLinear(name + ".linear_2", {width, width}, 0.5, ParameterKind::kPrecise),
          &parameters_[first]};
}

at::Tensor Tracked(const Parameter& parameter) {
  if (!at::GradMode::is_enabled() || !parameter.gradient.defined()) return parameter.value;
  at::Tensor leaf = parameter.value.detach().requires_grad_();
  leaf.mutable_grad() = parameter.gradient;
  return leaf;
}

at::Tensor ChannelsFirst(const std::vector<at::Tensor>& parts, int64_t cells) {
  std::vector<at::Tensor> channels;
  channels.reserve(parts.size());
  for (const at::Tensor& part : parts) {
    channels.push_back(part.unflatten(2, {cells, part.size(2) / cells}).transpose(2, 3));
  }
  return at::cat(channels, 2).flatten(2);
}

at::Tensor RotaryTable(const at::Tensor& positions, std::array<int64_t, 3> pairs, double base) {
  std::vector<at::Tensor> axes = positions.to(at::kDouble).unbind(1);
  for (size_t axis = 0; axis < 3; ++axis) axes[axis] = Angles(axes[axis], pairs[axis], base);
  const at::Tensor angles = at::cat(axes, 1);
  return at::stack({angles.cos(), angles.sin()}, 2);
}

}  // namespace dsv::model
