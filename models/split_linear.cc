#include "models/split_linear.h"

#include <ATen/ATen.h>

#include <functional>
#include <utility>

#include "kernels/block_ops.h"

namespace dsv::model {
namespace {

enum Axis { kTokens = 1, kChannels = 2 };

using LinearMap = std::function<at::Tensor(const at::Tensor&)>;

// Pads `x` with zeros, or cuts it, to `tokens` tokens.
at::Tensor Resized(const at::Tensor& x, int64_t tokens) {
  if (tokens <= x.size(kTokens)) return x.narrow(kTokens, 0, tokens);
  return at::constant_pad_nd(x, {0, 0, 0, tokens - x.size(kTokens)});
}

// An undefined gradient becomes zeros, because this rank must still join the others' collective.
void RecordCollective(const Tensors& inputs, const at::Tensor& output,
                      std::function<Tensors(const at::Tensor&)> derivative) {
  Record(inputs, /*learns=*/false, {output},
         [derivative = std::move(derivative), sizes = output.sizes().vec(),
          options = output.options()](const Tensors& gradients) {
           return derivative(gradients[0].defined() ? gradients[0] : at::zeros(sizes, options));
         });
}

at::Tensor Apply(const at::Tensor& x, const LinearMap& map, LinearMap transposed) {
  at::Tensor output = map(x.detach()).detach();
  RecordCollective({x}, output, [transposed = std::move(transposed)](const at::Tensor& gradient) {
    return Tensors{transposed(gradient)};
  });
  return output;
}

// The four collectives that convert between a rank's own tokens and all tokens of its group. They
// form two pairs, and each member of a pair is the other's backward pass.
struct TokenExchange {
  LinearMap Gather() const {
    return [*this](const at::Tensor& x) { return group->AllGather(Resized(x, padded), kTokens); };
  }
  LinearMap Sum() const {
    return
        [*this](const at::Tensor& x) { return Resized(group->ReduceScatter(x, kTokens), tokens); };
  }
  LinearMap ToOwnChannels() const {
    return [*this](const at::Tensor& x) {
      return group->AllToAll(Resized(x, padded), kChannels, kTokens);
    };
  }
  LinearMap ToOwnTokens() const {
    return [*this](const at::Tensor& x) {
      return Resized(group->AllToAll(x, kTokens, kChannels), tokens);
    };
  }

  const TensorGroup* group;
  int64_t tokens;
  int64_t padded;
};

}  // namespace

Tensors SplitLinear::EachPart(const std::vector<SplitLinear>& layers, const at::Tensor& x,
                              const kernels::Fp8Rows& in_fp8) {
  std::vector<Linear> parts;
  parts.reserve(layers.size());
  for (const SplitLinear& layer : layers) parts.push_back(layer.part_);
  return Linear::Each(parts, x, in_fp8);
}

Tensors SplitLinear::Each(const std::vector<SplitLinear>& layers, const kernels::Branch& branch,
                          int64_t padded) {
  const at::Tensor& x = branch.normed;
  if (layers[0].group_ == nullptr) return EachPart(layers, x, branch.fp8);
  const TokenExchange exchange = {layers[0].group_, x.size(kTokens), padded};
  Tensors outputs = EachPart(layers, Apply(x, exchange.Gather(), exchange.Sum()));
  for (at::Tensor& output : outputs) {
    output = Apply(output, exchange.ToOwnTokens(), exchange.ToOwnChannels());
  }
  return outputs;
}

Tensors SplitLinear::EachOfWhole(const std::vector<SplitLinear>& layers, const at::Tensor& x) {
  std::vector<SplitLinear> precise = layers;
  for (SplitLinear& layer : precise) layer = layer.WithoutFp8();
  Tensors outputs = EachPart(precise, x);
  const TensorGroup* group = layers[0].group_;
  if (group == nullptr) return outputs;
  for (at::Tensor& output : outputs) {
    output = Apply(
        output, [group](const at::Tensor& part) { return group->AllGather(part, kChannels); },
        [group](const at::Tensor& whole) { return group->ReduceScatter(whole, kChannels); });
  }
  return outputs;
}

at::Tensor SplitLinear::Add(const at::Tensor& residual, const at::Tensor& x, int64_t padded) const {
  if (group_ == nullptr) return part_.Add(residual, x);
  const TokenExchange exchange = {group_, x.size(kTokens), padded};
  const at::Tensor channels = Apply(x, exchange.ToOwnChannels(), exchange.ToOwnTokens());
  return residual + Apply(part_(channels), exchange.Sum(), exchange.Gather());
}

at::Tensor SplitLinear::AddGated(const at::Tensor& residual, const at::Tensor& x,
                                 const at::Tensor& gate, int64_t padded) const {
  if (group_ == nullptr) return part_.AddGated(residual, x, gate);
  const TokenExchange exchange = {group_, x.size(kTokens), padded};
  return AddGatedSum(residual, Apply(x, exchange.ToOwnChannels(), exchange.ToOwnTokens()),
                     /*gelu=*/false, gate, OutputUse::kValue);
}

at::Tensor SplitLinear::AddGatedMlp(const kernels::Branch& branch, const SplitLinear& up,
                                    const at::Tensor& gate, OutputUse use, int64_t padded) const {
  if (group_ == nullptr) return part_.AddGatedMlp(branch, up.part_, gate, use);
  const TokenExchange exchange = {group_, branch.normed.size(kTokens), padded};
  return AddGatedSum(branch.residual,
                     up.part_(Apply(branch.normed, exchange.Gather(), exchange.Sum())),
                     /*gelu=*/true, gate, use);
}

// The gate can be applied before or after the sum over ranks. The output applies it after, where
// there are fewer rows. Autograd's graph applies it before, where Linear can compute the gate's
// gradient without the layer's output.
at::Tensor SplitLinear::AddGatedSum(const at::Tensor& residual, const at::Tensor& channels,
                                    bool gelu, const at::Tensor& gate, OutputUse use) const {
  const TokenExchange exchange = {group_, residual.size(kTokens),
                                  channels.size(kTokens) / group_->size()};
  at::Tensor output;
  if (const at::NoGradGuard no_grad; use == OutputUse::kValue) {
    const at::Tensor branch = exchange.Sum()(part_(gelu ? at::gelu(channels, "tanh") : channels));
    output = kernels::GatedResidual(residual, branch, gate).detach();
  } else {
    output = Placeholder(residual.sizes(), residual.options());
  }
  const at::Tensor nothing = Placeholder(
      {channels.size(0), channels.size(kTokens), residual.size(kChannels)}, residual.options());
  const at::Tensor term =
      part_.AddGatedProduct(nothing, channels, gelu, gate, OutputUse::kGraphOnly);
  RecordCollective({residual, term}, output,
                   [gather = exchange.Gather()](const at::Tensor& gradient) {
                     return Tensors{gradient, gather(gradient)};
                   });
  return output;
}

}  // namespace dsv::model
