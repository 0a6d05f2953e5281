#include "models/linear.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/block_ops.h"
#include "kernels/gelu.h"
#include "kernels/matrix_ops.h"
#include "models/derivative.h"

namespace dsv::model {
namespace {

using kernels::CanFuseProductSum;
using kernels::Factor;
using kernels::MultiplyInto;
using kernels::ProductSum;

at::Tensor Rows(const at::Tensor& activations) { return activations.flatten(0, 1); }
at::Tensor Matrix(const at::Tensor& weight) { return weight.flatten(1); }
at::Tensor ValueOf(const Parameter* parameter) {
  return parameter != nullptr ? parameter->value : at::Tensor();
}
kernels::Fp8Rows QuantizeColumns(const at::Tensor& weight) {
  return kernels::QuantizeRows(kernels::Transposed(weight));
}

Factor FactorOf(const kernels::Fp8Rows& rows) { return {rows.values, rows.scales}; }

// Reshapes `rows` to the batch and token dimensions of `like`.
at::Tensor Unflatten(const at::Tensor& rows, const at::Tensor& like) {
  return at::_unsafe_view(rows, {like.size(0), like.size(1), rows.size(1)});
}

}  // namespace

Linear Linear::WithoutFp8() const {
  Linear layer = *this;
  layer.allows_fp8_ = false;
  return layer;
}

bool Linear::InFp8() const {
  return allows_fp8_ && weight_->in_fp8 && weight_->value.size(0) % kernels::kFp8Unit == 0 &&
         weight_->value.size(1) % kernels::kFp8Unit == 0;
}

at::Tensor Linear::Weight() const {
  at::Tensor weight = Matrix(weight_->value);
  const auto& [a, b, scale] = adapter_;
  if (a == nullptr) return weight;
  if (!CanFuseProductSum(weight, a->value.size(0)))
    return at::addmm(weight, b->value, a->value, 1, scale);
  at::Tensor merged = at::empty(weight.sizes(), weight.options());
  ProductSum(merged, weight, {b->value, {}}, {a->value.t(), {}}, {}, static_cast<float>(scale));
  return merged;
}

at::Tensor Linear::Product(const kernels::Fp8Rows& x) const {
  return kernels::Fp8Product(x, kernels::QuantizeRows(Weight()), ValueOf(bias_));
}

at::Tensor Linear::Product(const at::Tensor& x, bool gelu) const {
  const at::NoGradGuard no_grad;
  if (InFp8()) return Product(gelu ? kernels::QuantizeGelu(x) : kernels::QuantizeRows(x));
  return at::linear(gelu ? at::gelu(x, "tanh") : x, Weight(), ValueOf(bias_));
}

Factor Linear::AsFactor(const at::Tensor& rows, bool gelu) const {
  if (InFp8()) return FactorOf(gelu ? kernels::QuantizeGelu(rows) : kernels::QuantizeRows(rows));
  return {gelu ? at::gelu(rows, "tanh") : rows, {}};
}

void Linear::AddParameterGradients(const at::Tensor& x, const at::Tensor& gradient,
                                   const at::Tensor& column_sums) const {
  if (!learns()) return;
  if (adapts()) return AddAdapterGradients(x, {{adapter_, gradient, {}}});
  MultiplyInto(Matrix(weight_->gradient), gradient.t(), x, /*keep=*/1);
  if (bias_ == nullptr) return;
  bias_->gradient.add_(column_sums.defined() ? column_sums
                                             : kernels::ColumnSums(gradient.unsqueeze(0))[0]);
}

void Linear::AddInputGradient(const at::Tensor& gradient, at::Tensor& sum,
                              const kernels::Fp8Rows& in_fp8) const {
  if (!InFp8()) {
    sum = sum.defined() ? sum.addmm_(gradient, Weight()) : gradient.mm(Weight());
    return;
  }
  const kernels::Fp8Rows left = in_fp8.values.defined() ? in_fp8 : kernels::QuantizeRows(gradient);
  const kernels::Fp8Rows right = QuantizeColumns(Weight());
  if (!sum.defined()) {
    sum = kernels::Fp8Product(left, right);
  } else if (CanFuseProductSum(sum, left.values.size(1))) {
    ProductSum(sum, sum, FactorOf(left), FactorOf(right));
  } else {
    sum.add_(kernels::Fp8Product(left, right));
  }
}

at::Tensor Linear::operator()(const at::Tensor& x) const { return Each({*this}, x)[0]; }

Tensors Linear::Each(const std::vector<Linear>& layers, const at::Tensor& x,
                     kernels::Fp8Rows in_fp8) {
  const at::Tensor rows = Rows(x.detach());
  if (!in_fp8.values.defined() && std::ranges::any_of(layers, &Linear::InFp8)) {
    in_fp8 = kernels::QuantizeRows(rows);
  }
  Tensors outputs;
  for (const Linear& layer : layers) {
    outputs.push_back(Unflatten(layer.InFp8() ? layer.Product(in_fp8) : layer.Product(rows), x));
  }
  const bool learns = std::ranges::any_of(layers, &Linear::learns);
  Record({x}, learns, outputs,
         [layers, kept = learns ? rows : at::Tensor(), sizes = x.sizes().vec(),
          goes_back = x.requires_grad()](const Tensors& gradients) {
           at::Tensor sum;
           std::vector<AdaptedOutput> adapted;
           for (size_t i = 0; i < layers.size(); ++i) {
             if (!gradients[i].defined()) continue;
             const at::Tensor gradient = Rows(gradients[i]).contiguous();
             if (layers[i].adapts()) {
               adapted.push_back({layers[i].adapter_, gradient, {}});
             } else {
               layers[i].AddParameterGradients(kept, gradient);
             }
             if (goes_back) layers[i].AddInputGradient(gradient, sum);
           }
           AddAdapterGradients(kept, adapted);
           return Tensors{sum.defined() ? at::_unsafe_view(sum, sizes) : sum};
         });
  return outputs;
}

at::Tensor Linear::Add(const at::Tensor& residual, const at::Tensor& x) const {
  if (!CanFuseProductSum(residual, x.size(2))) return residual + (*this)(x);
  const at::Tensor rows = Rows(x.detach());
  at::Tensor output = at::empty(residual.sizes(), residual.options());
  ProductSum(Rows(output), Rows(residual.detach()), AsFactor(rows), AsFactor(Weight()),
             ValueOf(bias_));
  Record({residual, x}, learns(), {output},
         [layer = *this, kept = learns() ? rows : at::Tensor()](const Tensors& gradients) {
           if (!gradients[0].defined()) return Tensors(2);
           const at::Tensor gradient = Rows(gradients[0]).contiguous();
           layer.AddParameterGradients(kept, gradient);
           at::Tensor of_x;
           layer.AddInputGradient(gradient, of_x);
           return Tensors{gradients[0], Unflatten(of_x, gradients[0])};
         });
  return output;
}

at::Tensor Linear::GatedOutput(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                               const at::Tensor& gate, OutputUse use) const {
  if (use == OutputUse::kGraphOnly) return Placeholder(residual.sizes(), residual.options());
  const at::NoGradGuard no_grad;
  // Folding the gate into the weight saves time only if tokens outnumber input channels.
  if (!CanFuseProductSum(residual, x.size(2)) || x.size(1) < x.size(2)) {
    return kernels::GatedResidual(residual, Unflatten(Product(Rows(x), gelu), x), gate).detach();
  }
  at::Tensor output = at::empty(residual.sizes(), residual.options());
  const Factor weight = AsFactor(Weight());
  for (int64_t clip = 0; clip < x.size(0); ++clip) {
    const Factor gated = InFp8() ? Factor{weight.values, weight.scales * gate[clip].unsqueeze(1)}
                                 : Factor{kernels::GatedWeight(weight.values, gate[clip]), {}};
    ProductSum(output[clip], residual[clip], AsFactor(x[clip], gelu), gated,
               bias_ != nullptr ? (gate[clip] * bias_->value).to(x.dtype()) : at::Tensor());
  }
  return output;
}

// The gate is folded into the weight, which avoids another pass over the tokens.
at::Tensor Linear::GatedInputGradient(const at::Tensor& gate, const at::Tensor& gradient) const {
  const at::Tensor weight = Weight();
  const auto gated_for = [&](int64_t clip) { return kernels::GatedWeight(weight, gate[clip]); };
  if (InFp8()) {
    Tensors clips;
    for (int64_t clip = 0; clip < gradient.size(0); ++clip) {
      clips.push_back(kernels::Fp8Product(kernels::QuantizeRows(gradient[clip]),
                                          QuantizeColumns(gated_for(clip))));
    }
    return clips.size() == 1 ? clips[0].unsqueeze(0) : at::stack(clips);
  }
  at::Tensor result =
      at::empty({gradient.size(0), gradient.size(1), weight.size(1)}, weight.options());
  for (int64_t clip = 0; clip < gradient.size(0); ++clip) {
    at::Tensor rows = result[clip];
    at::mm_out(rows, gradient[clip], gated_for(clip));
  }
  return result;
}

// Let G = dy^T x for one clip. The weight's gradient is gate * G. The gate's gradient is the row
// sum of W * G, plus a term from the bias. So the layer's output is neither stored nor recomputed.
at::Tensor Linear::AddGatedParameterGradients(const at::Tensor& x, const at::Tensor& gate,
                                              const at::Tensor& gradient,
                                              const kernels::Fp8Rows& in_fp8) const {
  if (!weight_->trained) {
    for (int64_t clip = 0; learns() && clip < x.size(0); ++clip) {
      AddAdapterGradients(x[clip], {{adapter_, gradient[clip], gate[clip]}});
    }
    return {};
  }
  at::Tensor gate_gradient;
  if (bias_ != nullptr) {
    const at::Tensor token_sums = kernels::ColumnSums(gradient);
    bias_->gradient.add_((token_sums * gate).sum(0));
    gate_gradient = token_sums * bias_->value;
  } else {
    gate_gradient = at::zeros(gate.sizes(), gate.options());
  }
  for (int64_t clip = 0; clip < gradient.size(0); ++clip) {
    at::Tensor outer;
    if (in_fp8.values.defined()) {
      const auto of_clip = [&](const at::Tensor& rows) {
        return rows.narrow(0, clip * gradient.size(1), gradient.size(1));
      };
      outer = kernels::Fp8WeightGradient(
          gradient[clip], kernels::Fp8Rows{of_clip(in_fp8.values), of_clip(in_fp8.scales)});
    } else {
      outer = at::empty(weight_->value.sizes(), gate.options());
      MultiplyInto(outer, gradient[clip].t(), x[clip], /*keep=*/0);
    }
    gate_gradient[clip].add_(
        kernels::GatedWeightBackward(outer, weight_->value, gate[clip], weight_->gradient));
  }
  return gate_gradient;
}

at::Tensor Linear::AddGatedProduct(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                                   const at::Tensor& gate, OutputUse use) const {
  at::Tensor output = GatedOutput(residual, x, gelu, gate, use);
  Record({residual, x, gate}, learns(), {output},
         [layer = *this, x = x.detach(), gelu, gate = gate.detach()](const Tensors& gradients) {
           if (!gradients[0].defined()) return Tensors(3);
           const at::Tensor gradient = gradients[0].contiguous();
           const at::Tensor of_x = layer.GatedInputGradient(gate, gradient);
           if (gelu) kernels::GeluBackward(Rows(x), Rows(of_x));
           return Tensors{gradients[0], of_x, layer.AddGatedParameterGradients(x, gate, gradient)};
         });
  return output;
}

at::Tensor Linear::AddGated(const at::Tensor& residual, const at::Tensor& x,
                            const at::Tensor& gate) const {
  return AddGatedProduct(residual, x, /*gelu=*/false, gate, OutputUse::kValue);
}

std::pair<at::Tensor, at::Tensor> Linear::MlpBackward(const Linear& up, const at::Tensor& rows,
                                                      const at::Tensor& hidden,
                                                      const at::Tensor& gate,
                                                      const at::Tensor& gradient) const {
  using enum kernels::GeluResults;
  at::Tensor of_hidden = Rows(GatedInputGradient(gate, gradient));
  at::Tensor of_x;
  if (TrainsInFp8() && up.TrainsInFp8() && rows.size(0) > 0) {
    const kernels::GeluGradient found = kernels::GeluBackward(Rows(hidden), of_hidden, kOnlyFp8);
    hidden.set_();  // Frees it.
    of_hidden.reset();
    up.weight_->gradient.add_(kernels::Fp8WeightGradient(found.fp8, rows));
    if (up.bias_ != nullptr) up.bias_->gradient.add_(found.column_sums);
    up.AddInputGradient({}, of_x, found.fp8);
    return {of_x, AddGatedParameterGradients({}, gate, gradient, found.activated)};
  }
  const kernels::GeluGradient found = kernels::GeluBackward(
      Rows(hidden), of_hidden, up.InFp8() ? kInPlaceAndFp8Gradient : kInPlace);
  const at::Tensor of_gate = AddGatedParameterGradients(hidden, gate, gradient);
  hidden.set_();
  up.AddParameterGradients(rows, of_hidden, found.column_sums);
  up.AddInputGradient(of_hidden, of_x, found.fp8);
  return {of_x, of_gate};
}

// Both layers share one node of the backward pass. GELU's backward kernel also produces the column
// sums and the FP8 rows that `up` needs, and separate nodes would have to compute those again.
at::Tensor Linear::AddGatedMlp(const kernels::Branch& branch, const Linear& up,
                               const at::Tensor& gate, OutputUse use) const {
  const auto& [x, residual, in_fp8] = branch;
  const at::Tensor rows = Rows(x.detach());
  // The fused GELU has the tanh form that we need only on a GPU, where cuBLASLt computes it.
  if (x.is_cuda() && x.scalar_type() == at::kBFloat16 && x.numel() > 0 &&
      !at::GradMode::is_enabled() && !up.InFp8()) {
    const at::Tensor hidden =
        at::_addmm_activation(up.bias_->value, rows, up.Weight().t(), 1, 1, /*use_gelu=*/true);
    return AddGated(residual, Unflatten(hidden, x), gate);
  }
  at::Tensor hidden = Unflatten(in_fp8.values.defined() ? up.Product(in_fp8) : up.Product(rows), x);
  at::Tensor output = GatedOutput(residual, hidden, /*gelu=*/true, gate, use);
  Record({residual, x, gate}, learns() || up.learns(), {output},
         [down = *this, up, rows, hidden = std::move(hidden),
          gate = gate.detach()](const Tensors& gradients) {
           if (!gradients[0].defined()) return Tensors(3);
           const at::Tensor gradient = gradients[0].contiguous();
           const auto [of_x, of_gate] = down.MlpBackward(up, rows, hidden, gate, gradient);
           return Tensors{gradients[0], Unflatten(of_x, gradient), of_gate};
         });
  return output;
}

}  // namespace dsv::model
