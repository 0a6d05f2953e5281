// A linear layer, which alone multiplies by its weights: with its adapter, forward and backward.
//
// The backward pass adds straight into the parameters' fp32 gradients. Autograd holds no weights:
// it reads them from the Parameter when it runs, so they can be taken back between the two passes.
// Activations are [batch, tokens, channels].

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "models/parameters.h"

namespace dsv::model {

// Whether a result is wanted, or only as a place to start the backward pass from.
enum class OutputUse { kValue, kGraphOnly };

// x W' + b, plus scale x A' B' with an adapter.
class Linear {
 public:
  struct Adapter {
    const Parameter* a = nullptr;
    const Parameter* b = nullptr;
    double scale = 1;
  };

  Linear() = default;
  Linear(const Parameter* weight, const Parameter* bias, Adapter adapter)
      : weight_(weight), bias_(bias), adapter_(adapter) {}

  at::Tensor operator()(const at::Tensor& x) const;
  // Several layers of one input, whose gradient then sums inside the matrix products.
  static std::vector<at::Tensor> Each(const std::vector<Linear>& layers, const at::Tensor& x);

  // residual + gate * layer(x), where gate is [batch, channels]. The gate of a frozen layer is
  // taken to be frozen too, and gets no gradient.
  at::Tensor AddGated(const at::Tensor& residual, const at::Tensor& x,
                      const at::Tensor& gate) const;
  // residual + gate * layer(gelu(up(x))), with the tanh form of GELU.
  at::Tensor AddGatedMlp(const at::Tensor& residual, const Linear& up, const at::Tensor& x,
                         const at::Tensor& gate, OutputUse use) const;
  // What those two come to: residual + gate * layer(x), with x through the GELU first if `gelu`.
  at::Tensor AddGatedProduct(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                             const at::Tensor& gate, OutputUse use) const;

 private:
  bool learns() const { return weight_->trained || (adapter_.a != nullptr && adapter_.a->trained); }

  // Autograd sees none of these. They take rows, [batch * tokens, channels].
  at::Tensor Product(const at::Tensor& x) const;
  // scale x A', the adapter's few channels.
  at::Tensor Narrowed(const at::Tensor& x) const;
  // Returns the gradient of Narrowed(x), if there is an adapter.
  at::Tensor AddParameterGradients(const at::Tensor& x, const at::Tensor& gradient) const;
  void AddInputGradient(const at::Tensor& gradient, const at::Tensor& narrowed_gradient,
                        at::Tensor& sum) const;

  std::vector<at::Tensor> TrainedGatedBackward(const at::Tensor& x, bool gelu,
                                               const at::Tensor& gate,
                                               const at::Tensor& gradient) const;
  at::Tensor FrozenGatedBackward(const at::Tensor& x, bool gelu, const at::Tensor& gate,
                                 const at::Tensor& gradient) const;

  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;  // Null if another rank adds it.
  Adapter adapter_;
};

}  // namespace dsv::model
