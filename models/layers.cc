#include "models/layers.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cmath>
#include <functional>
#include <memory>
#include <utility>

#include "kernels/block_ops.h"

namespace dsv::model {
namespace {

using Tensors = std::vector<at::Tensor>;
// From the outputs' gradients to the inputs'.
using Derivative = std::function<Tensors(const Tensors&)>;

class DerivativeNode : public torch::autograd::Node {
 public:
  explicit DerivativeNode(Derivative derivative) : derivative_(std::move(derivative)) {}

  void release_variables() override { derivative_ = nullptr; }

 private:
  Tensors apply(Tensors&& gradients) override { return derivative_(gradients); }

  Derivative derivative_;
};

// Tells autograd that `outputs`, computed behind its back, came from `inputs`.
void Record(const Tensors& inputs, const Tensors& outputs, Derivative derivative) {
  if (!at::GradMode::is_enabled() || !torch::autograd::any_variable_requires_grad(inputs)) return;
  const std::shared_ptr<torch::autograd::Node> node(new DerivativeNode(std::move(derivative)),
                                                    torch::autograd::deleteNode);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
}

at::Tensor Rows(const at::Tensor& activations) { return activations.flatten(0, 1); }
at::Tensor Matrix(const at::Tensor& weight) { return weight.flatten(1); }
at::Tensor Gelu(const at::Tensor& x) { return at::gelu(x, "tanh"); }

// `rows` with the batch and tokens of `like`.
at::Tensor Unflatten(const at::Tensor& rows, const at::Tensor& like) {
  return at::_unsafe_view(rows, {like.size(0), like.size(1), rows.size(1)});
}

// The layer without its adapter, and unseen by autograd.
at::Tensor Product(const Linear& layer, const at::Tensor& x) {
  const at::NoGradGuard no_grad;
  const at::Tensor weight = Matrix(layer.weight->value).t();
  return Unflatten(layer.bias != nullptr ? at::addmm(layer.bias->value, Rows(x), weight)
                                         : at::mm(Rows(x), weight),
                   x);
}

// sum = keep * sum + left * right, with no rounding to the factors' type on the way.
void MultiplyInto(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, double keep) {
  if (sum.is_cuda() && left.scalar_type() != sum.scalar_type() && left.size(1) > 0) {
    at::addmm_out(sum, sum, left, right, sum.scalar_type(), keep);
  } else {
    sum.addmm_(left.to(sum.scalar_type()), right.to(sum.scalar_type()), keep);
  }
}

at::Tensor LinearBackward(const std::vector<Linear>& layers, const at::Tensor& x,
                          const Tensors& gradients) {
  at::Tensor x_gradient;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const Linear& layer = layers[i];
    const at::Tensor gradient = Rows(gradients[i]).contiguous();
    if (const at::Tensor& sum = layer.weight->gradient; sum.defined()) {
      MultiplyInto(Matrix(sum), gradient.t(), Rows(x), /*keep=*/1);
      if (layer.bias != nullptr)
        layer.bias->gradient.add_(gradient.sum(0, false, sum.scalar_type()));
    }
    const at::Tensor weight = Matrix(layer.weight->value);
    x_gradient = x_gradient.defined() ? x_gradient.addmm_(gradient, weight) : gradient.mm(weight);
  }
  return x_gradient.defined() ? Unflatten(x_gradient, x) : x_gradient;
}

// The backward pass of gate * layer(activation(x)), without the layer's output. With G = dy' h for
// a clip, the weight's gradient is gate * G and the gate's is the row sum of W * G, plus the bias's
// share. So the output is neither stored nor recomputed, and the gate costs no pass over tokens.
Tensors GatedBackward(const Linear& layer, const at::Tensor& x, bool gelu, const at::Tensor& gate,
                      const at::Tensor& output_gradient) {
  const at::Tensor& weight = layer.weight->value;
  const at::Tensor gradient = output_gradient.contiguous();
  const at::Tensor token_sums = gradient.sum(1, false, gate.scalar_type());
  layer.bias->gradient.add_((token_sums * gate).sum(0));
  const at::Tensor gate_gradient = token_sums * layer.bias->value;

  const at::Tensor outer = at::empty(weight.sizes(), gate.options());
  for (int64_t clip = 0; clip < x.size(0); ++clip) {
    MultiplyInto(outer, gradient[clip].t(), gelu ? Gelu(x[clip]) : x[clip], /*keep=*/0);
    layer.weight->gradient.addcmul_(outer, gate[clip].unsqueeze(1));
    gate_gradient[clip].add_(outer.mul_(weight).sum(1));
  }

  at::Tensor gated = at::empty({x.size(0), weight.size(0), weight.size(1)}, weight.options());
  at::mul_out(gated, gate.unsqueeze(2), weight);
  at::Tensor x_gradient = at::empty(x.sizes(), x.options());
  for (int64_t clip = 0; clip < x.size(0); ++clip) {
    at::Tensor rows = x_gradient[clip];
    at::mm_out(rows, gradient[clip], gated[clip]);
  }
  if (gelu) at::gelu_backward_out(x_gradient, x_gradient, x, "tanh");
  return {output_gradient, x_gradient, gate_gradient};
}

at::Tensor AddGatedLayer(const at::Tensor& residual, const Linear& layer, const at::Tensor& x,
                         bool gelu, const at::Tensor& gate, OutputUse use) {
  if (layer.lora_a != nullptr) {
    return kernels::GatedResidual(residual, Apply(layer, gelu ? Gelu(x) : x), gate);
  }
  at::Tensor output;
  if (const at::NoGradGuard no_grad; use == OutputUse::kValue) {
    output = kernels::GatedResidual(residual, Product(layer, gelu ? Gelu(x) : x), gate).detach();
  } else {
    output = at::empty_strided(residual.sizes(), {0, 0, 0}, residual.options());
  }
  Record({residual, x, gate}, {output},
         [layer, x = x.detach(), gelu, gate = gate.detach()](const Tensors& gradients) {
           return GatedBackward(layer, x, gelu, gate, gradients[0]);
         });
  return output;
}

}  // namespace

LayerFactory::LayerFactory(Parameters& parameters, std::string prefix, int64_t block,
                           LoraOptions lora)
    : parameters_(parameters), prefix_(std::move(prefix)), block_(block), lora_(lora) {}

const Parameter* LayerFactory::Add(const std::string& name, std::vector<int64_t> shape,
                                   Initial initial, ParameterKind kind) {
  const int64_t block = kind == ParameterKind::kPrecise ? Parameter::kWholePass : block_;
  parameters_.push_back({prefix_ + name, std::move(shape), initial, kind, block});
  return &parameters_.back();
}

const Parameter* LayerFactory::AddPrecise(const std::string& name, std::vector<int64_t> shape,
                                          Initial initial) {
  return Add(name, std::move(shape), initial, ParameterKind::kPrecise);
}

Linear LayerFactory::AddLinear(const std::string& name, const std::vector<int64_t>& shape,
                               double gain, ParameterKind kind) {
  const int64_t outputs = shape[0];
  const int64_t inputs = c10::multiply_integers(shape) / outputs;
  const Initial xavier{.deviation = gain * std::sqrt(2.0 / (inputs + outputs))};
  Linear layer{.weight = Add(name + ".weight", shape, xavier, kind),
               .bias = Add(name + ".bias", {outputs}, {}, kind)};
  if (lora_.rank > 0) {
    // As PEFT starts them: the pair changes nothing until B has learnt.
    layer.lora_a = Add(name + ".lora_A.weight", {lora_.rank, inputs},
                       {.deviation = std::sqrt(1.0 / (3 * inputs))}, ParameterKind::kAdapter);
    layer.lora_b = Add(name + ".lora_B.weight", {outputs, lora_.rank}, {}, ParameterKind::kAdapter);
    layer.lora_scale = lora_.scale;
  }
  return layer;
}

at::Tensor Tracked(const Parameter& parameter) {
  if (!at::GradMode::is_enabled() || !parameter.gradient.defined()) return parameter.value;
  at::Tensor leaf = parameter.value.detach().requires_grad_();
  leaf.mutable_grad() = parameter.gradient;
  return leaf;
}

at::Tensor Apply(const Linear& layer, const at::Tensor& x) { return ApplyEach({layer}, x)[0]; }

Tensors ApplyEach(const std::vector<Linear>& layers, const at::Tensor& x) {
  Tensors outputs;
  for (const Linear& layer : layers) outputs.push_back(Product(layer, x));
  Record({x}, outputs, [layers, x = x.detach()](const Tensors& gradients) {
    return Tensors{LinearBackward(layers, x, gradients)};
  });
  for (size_t i = 0; i < layers.size(); ++i) {
    if (const Linear& layer = layers[i]; layer.lora_a != nullptr) {
      const at::Tensor update = Apply({layer.lora_b}, Apply({layer.lora_a}, x) * layer.lora_scale);
      outputs[i] = outputs[i] + update;
    }
  }
  return outputs;
}

at::Tensor AddGated(const at::Tensor& residual, const Linear& layer, const at::Tensor& x,
                    const at::Tensor& gate) {
  return AddGatedLayer(residual, layer, x, /*gelu=*/false, gate, OutputUse::kValue);
}

at::Tensor AddGatedMlp(const at::Tensor& residual, const Linear& up, const Linear& down,
                       const at::Tensor& x, const at::Tensor& gate, OutputUse use) {
  // The GELU of cuBLASLt's epilogue is the tanh form, as Wan's is; on the CPU it is not.
  if (x.is_cuda() && x.scalar_type() == at::kBFloat16 && x.numel() > 0 &&
      !at::GradMode::is_enabled() && up.lora_a == nullptr) {
    const at::Tensor hidden = at::_addmm_activation(up.bias->value, Rows(x), up.weight->value.t(),
                                                    1, 1, /*use_gelu=*/true);
    return AddGated(residual, down, Unflatten(hidden, x), gate);
  }
  return AddGatedLayer(residual, down, Apply(up, x), /*gelu=*/true, gate, use);
}

}  // namespace dsv::model
