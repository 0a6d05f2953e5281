// A linear layer, which alone multiplies by its weights: with its adapter, forward and backward.
//
// The backward pass adds straight into the parameters' fp32 gradients. Autograd holds no weights:
// it reads them from the Parameter when it runs, so they can be taken back between the two passes.
// Activations are [batch, tokens, channels].

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/block_ops.h"
#include "kernels/fp8.h"
#include "models/adapter.h"
#include "models/parameters.h"
#include "models/product_sum.h"

namespace dsv::model {

// Whether a result is wanted, or only as a place to start the backward pass from.
enum class OutputUse { kValue, kGraphOnly };

// x (W + scale B A)' + b, where A and B are the adapter's. Their sum is rounded as a trained weight
// is, and costs less than passing over the tokens for them.
//
// If the weight is lent `in_fp8`, the output and the input's gradient come from FP8 products. The
// parameters' gradients never do.
class Linear {
 public:
  Linear() = default;
  Linear(const Parameter* weight, const Parameter* bias, Adapter adapter)
      : weight_(weight), bias_(bias), adapter_(adapter) {}

  // For a layer of few rows, which FP8 would not make faster.
  Linear WithoutFp8() const;
  bool InFp8() const;

  at::Tensor operator()(const at::Tensor& x) const;
  // Several layers of one input, whose gradient then sums inside the matrix products. `in_fp8`
  // is its rows in FP8, if they are at hand.
  static std::vector<at::Tensor> Each(const std::vector<Linear>& layers, const at::Tensor& x,
                                      kernels::Fp8Rows in_fp8 = {});

  // residual + layer(x).
  at::Tensor Add(const at::Tensor& residual, const at::Tensor& x) const;
  // residual + gate * layer(x), where gate is [batch, channels]. The gate of a frozen layer is
  // taken to be frozen too, and gets no gradient.
  at::Tensor AddGated(const at::Tensor& residual, const at::Tensor& x,
                      const at::Tensor& gate) const;
  // residual + gate * layer(gelu(up(normed))), with the tanh form of GELU.
  at::Tensor AddGatedMlp(const kernels::Branch& branch, const Linear& up, const at::Tensor& gate,
                         OutputUse use) const;
  // residual + gate * layer(x), with x through the GELU first if `gelu`. The backward pass then
  // overwrites x.
  at::Tensor AddGatedProduct(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                             const at::Tensor& gate, OutputUse use) const;

 private:
  bool adapts() const { return !weight_->trained && adapter_.a != nullptr && adapter_.a->trained; }
  bool learns() const { return weight_->trained || adapts(); }

  // Autograd sees none of these. They take rows, [batch * tokens, channels].
  at::Tensor Weight() const;
  at::Tensor Product(const at::Tensor& x, bool gelu = false) const;
  at::Tensor Product(const kernels::Fp8Rows& x) const;
  Factor AsFactor(const at::Tensor& rows, bool gelu = false) const;
  // What is known of `gradient` is passed along, and what is undefined is computed.
  void AddParameterGradients(const at::Tensor& x, const at::Tensor& gradient,
                             const at::Tensor& column_sums = {}) const;
  void AddInputGradient(const at::Tensor& gradient, at::Tensor& sum,
                        const kernels::Fp8Rows& in_fp8 = {}) const;

  // These take activations.
  at::Tensor GatedOutput(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                         const at::Tensor& gate, OutputUse use) const;
  at::Tensor GatedInputGradient(const at::Tensor& gate, const at::Tensor& gradient) const;
  // Returns the gate's gradient.
  at::Tensor AddGatedParameterGradients(const at::Tensor& x, const at::Tensor& gate,
                                        const at::Tensor& gradient) const;

  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;  // Null if another rank adds it.
  Adapter adapter_;
  bool allows_fp8_ = true;
};

}  // namespace dsv::model
