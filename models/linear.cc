#include "models/linear.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/block_ops.h"
#include "models/derivative.h"

namespace dsv::model {
namespace {

at::Tensor Rows(const at::Tensor& activations) { return activations.flatten(0, 1); }
at::Tensor Matrix(const at::Tensor& weight) { return weight.flatten(1); }
at::Tensor Gelu(const at::Tensor& x) { return at::gelu(x, "tanh"); }

// `rows` with the batch and tokens of `like`.
at::Tensor Unflatten(const at::Tensor& rows, const at::Tensor& like) {
  return at::_unsafe_view(rows, {like.size(0), like.size(1), rows.size(1)});
}

// sum = keep * sum + left * right, with no rounding to the factors' type on the way.
void MultiplyInto(at::Tensor sum, const at::Tensor& left, const at::Tensor& right, double keep) {
  if (sum.is_cuda() && left.scalar_type() != sum.scalar_type() && left.size(1) > 0) {
    at::addmm_out(sum, sum, left, right, sum.scalar_type(), keep);
  } else {
    sum.addmm_(left.to(sum.scalar_type()), right.to(sum.scalar_type()), keep);
  }
}

}  // namespace

at::Tensor Linear::Narrowed(const at::Tensor& x) const {
  return x.mm(adapter_.a->value.t()).mul_(adapter_.scale);
}

at::Tensor Linear::Product(const at::Tensor& x) const {
  const at::NoGradGuard no_grad;
  const at::Tensor weight = Matrix(weight_->value).t();
  at::Tensor product = bias_ != nullptr ? at::addmm(bias_->value, x, weight) : x.mm(weight);
  if (adapter_.a != nullptr) product.addmm_(Narrowed(x), adapter_.b->value.t());
  return product;
}

at::Tensor Linear::AddParameterGradients(const at::Tensor& x, const at::Tensor& gradient) const {
  if (weight_->trained) {
    MultiplyInto(Matrix(weight_->gradient), gradient.t(), x, /*keep=*/1);
    if (bias_ != nullptr) {
      bias_->gradient.add_(gradient.sum(0, false, bias_->gradient.scalar_type()));
    }
  }
  if (adapter_.a == nullptr) return {};
  at::Tensor narrowed_gradient = gradient.mm(adapter_.b->value).mul_(adapter_.scale);
  MultiplyInto(adapter_.b->gradient, gradient.t(), Narrowed(x), /*keep=*/1);
  MultiplyInto(adapter_.a->gradient, narrowed_gradient.t(), x, /*keep=*/1);
  return narrowed_gradient;
}

void Linear::AddInputGradient(const at::Tensor& gradient, const at::Tensor& narrowed_gradient,
                              at::Tensor& sum) const {
  const at::Tensor weight = Matrix(weight_->value);
  sum = sum.defined() ? sum.addmm_(gradient, weight) : gradient.mm(weight);
  if (narrowed_gradient.defined()) sum.addmm_(narrowed_gradient, adapter_.a->value);
}

at::Tensor Linear::operator()(const at::Tensor& x) const { return Each({*this}, x)[0]; }

Tensors Linear::Each(const std::vector<Linear>& layers, const at::Tensor& x) {
  const at::Tensor rows = Rows(x.detach());
  Tensors outputs;
  for (const Linear& layer : layers) outputs.push_back(Unflatten(layer.Product(rows), x));
  const bool learns = std::ranges::any_of(layers, &Linear::learns);
  Record({x}, learns, outputs,
         [layers, kept = learns ? rows : at::Tensor(), sizes = x.sizes().vec(),
          goes_back = x.requires_grad()](const Tensors& gradients) {
           at::Tensor sum;
           for (size_t i = 0; i < layers.size(); ++i) {
             if (!gradients[i].defined()) continue;
             const at::Tensor gradient = Rows(gradients[i]).contiguous();
             const at::Tensor narrowed = layers[i].AddParameterGradients(kept, gradient);
             if (goes_back) layers[i].AddInputGradient(gradient, narrowed, sum);
           }
           return Tensors{sum.defined() ? at::_unsafe_view(sum, sizes) : sum};
         });
  return outputs;
}

// The backward pass of gate * layer(activation(x)), without the layer's output. With G = dy' h for
// a clip, the weight's gradient is gate * G and the gate's is the row sum of W * G, plus the bias's
// share. So the output is neither stored nor recomputed, and the gate costs no pass over tokens.
Tensors Linear::TrainedGatedBackward(const at::Tensor& x, bool gelu, const at::Tensor& gate,
                                     const at::Tensor& gradient) const {
  const at::Tensor& weight = weight_->value;
  at::Tensor gate_gradient;
  if (bias_ != nullptr) {
    const at::Tensor token_sums = gradient.sum(1, false, gate.scalar_type());
    bias_->gradient.add_((token_sums * gate).sum(0));
    gate_gradient = token_sums * bias_->value;
  } else {
    gate_gradient = at::zeros(gate.sizes(), gate.options());
  }

  const at::Tensor outer = at::empty(weight.sizes(), gate.options());
  for (int64_t clip = 0; clip < x.size(0); ++clip) {
    MultiplyInto(outer, gradient[clip].t(), gelu ? Gelu(x[clip]) : x[clip], /*keep=*/0);
    weight_->gradient.addcmul_(outer, gate[clip].unsqueeze(1));
    gate_gradient[clip].add_(outer.mul_(weight).sum(1));
  }

  at::Tensor gated = at::empty({x.size(0), weight.size(0), weight.size(1)}, weight.options());
  at::mul_out(gated, gate.unsqueeze(2), weight);
  const at::Tensor x_gradient = at::empty(x.sizes(), x.options());
  for (int64_t clip = 0; clip < x.size(0); ++clip) {
    at::Tensor rows = x_gradient[clip];
    at::mm_out(rows, gradient[clip], gated[clip]);
  }
  return {x_gradient, gate_gradient};
}

at::Tensor Linear::FrozenGatedBackward(const at::Tensor& x, bool gelu, const at::Tensor& gate,
                                       const at::Tensor& gradient) const {
  at::Tensor gated = at::empty_like(gradient);
  at::mul_out(gated, gradient, gate.unsqueeze(1));
  const at::Tensor narrowed =
      learns() ? AddParameterGradients(Rows(gelu ? Gelu(x) : x), Rows(gated)) : at::Tensor();
  at::Tensor x_gradient;
  AddInputGradient(Rows(gated), narrowed, x_gradient);
  return Unflatten(x_gradient, x);
}

at::Tensor Linear::AddGatedProduct(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                                   const at::Tensor& gate, OutputUse use) const {
  at::Tensor output;
  if (const at::NoGradGuard no_grad; use == OutputUse::kValue) {
    const at::Tensor branch = Unflatten(Product(Rows(gelu ? Gelu(x) : x)), x);
    output = kernels::GatedResidual(residual, branch, gate).detach();
  } else {
    output = Placeholder(residual.sizes(), residual.options());
  }
  Record({residual, x, gate}, learns(), {output},
         [layer = *this, x = x.detach(), gelu, gate = gate.detach()](const Tensors& gradients) {
           if (!gradients[0].defined()) return Tensors(3);
           const at::Tensor gradient = gradients[0].contiguous();
           Tensors inner = layer.weight_->trained
                               ? layer.TrainedGatedBackward(x, gelu, gate, gradient)
                               : Tensors{layer.FrozenGatedBackward(x, gelu, gate, gradient), {}};
           if (gelu) at::gelu_backward_out(inner[0], inner[0], x, "tanh");
           return Tensors{gradients[0], inner[0], inner[1]};
         });
  return output;
}

at::Tensor Linear::AddGated(const at::Tensor& residual, const at::Tensor& x,
                            const at::Tensor& gate) const {
  return AddGatedProduct(residual, x, /*gelu=*/false, gate, OutputUse::kValue);
}

at::Tensor Linear::AddGatedMlp(const at::Tensor& residual, const Linear& up, const at::Tensor& x,
                               const at::Tensor& gate, OutputUse use) const {
  // The GELU of cuBLASLt's epilogue is the tanh form; on the CPU it is not.
  if (x.is_cuda() && x.scalar_type() == at::kBFloat16 && x.numel() > 0 &&
      !at::GradMode::is_enabled() && up.adapter_.a == nullptr) {
    const at::Tensor hidden = at::_addmm_activation(up.bias_->value, Rows(x), up.weight_->value.t(),
                                                    1, 1, /*use_gelu=*/true);
    return AddGated(residual, Unflatten(hidden, x), gate);
  }
  return AddGatedProduct(residual, up(x), /*gelu=*/true, gate, use);
}

}  // namespace dsv::model
