// A linear layer with an optional LoRA, and its backward pass. No other code multiplies by its
// weights.
//
// The backward pass adds straight into the parameters' fp32 gradients. Autograd holds no weights:
// it reads them from the Parameter when it runs, so FSDP can reshard them between the two passes.
// Activations are [batch, tokens, channels].

#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "kernels/block_ops.h"
#include "kernels/fp8.h"
#include "kernels/product_sum.h"
#include "models/adapter.h"
#include "models/parameters.h"

namespace dsv::model {

// Whether the caller needs an output's value, or only a graph to start the backward pass from.
enum class OutputUse { kValue, kGraphOnly };

// Computes x (W + scale B A)^T + b, where A and B are the LoRA's matrices. Merging them into a copy
// of W costs less than two more passes over the tokens. The copy is rounded as a trained weight is.
//
// If the weight is marked `in_fp8`, the output and the input's gradient come from FP8 products. In
// AddGatedMlp, a trained weight's gradient uses FP8 too. In the other, narrower layers, transposing
// the operands would cost as much as FP8 saves.
class Linear {
 public:
  Linear() = default;
  Linear(const Parameter* weight, const Parameter* bias, Adapter adapter)
      : weight_(weight), bias_(bias), adapter_(adapter) {}

  // Returns this layer in bf16. FP8 would not speed up a layer that sees few rows.
  Linear WithoutFp8() const;
  bool InFp8() const;

  at::Tensor operator()(const at::Tensor& x) const;
  // Runs several layers on one input, so that its gradient is summed inside the matrix products.
  // `in_fp8` holds the input's rows in FP8, if the caller has them.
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
  // Returns residual + gate * layer(x). If `gelu` is set, it applies GELU to x first, and the
  // backward pass overwrites x.
  at::Tensor AddGatedProduct(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                             const at::Tensor& gate, OutputUse use) const;

 private:
  bool adapts() const { return !weight_->trained && adapter_.a != nullptr && adapter_.a->trained; }
  bool learns() const { return weight_->trained || adapts(); }
  bool TrainsInFp8() const { return weight_->trained && InFp8(); }

  // Autograd does not record these methods. They take rows, [batch * tokens, channels].
  at::Tensor Weight() const;
  at::Tensor Product(const at::Tensor& x, bool gelu = false) const;
  at::Tensor Product(const kernels::Fp8Rows& x) const;
  kernels::Factor AsFactor(const at::Tensor& rows, bool gelu = false) const;
  // `column_sums` and `in_fp8` are computed from `gradient` unless the caller passes them.
  void AddParameterGradients(const at::Tensor& x, const at::Tensor& gradient,
                             const at::Tensor& column_sums = {}) const;
  void AddInputGradient(const at::Tensor& gradient, at::Tensor& sum,
                        const kernels::Fp8Rows& in_fp8 = {}) const;

  // These take [batch, tokens, channels].
  at::Tensor GatedOutput(const at::Tensor& residual, const at::Tensor& x, bool gelu,
                         const at::Tensor& gate, OutputUse use) const;
  at::Tensor GatedInputGradient(const at::Tensor& gate, const at::Tensor& gradient) const;
  // Returns the gate's gradient. If the weight is trained, x may be given as FP8 rows instead.
  at::Tensor AddGatedParameterGradients(const at::Tensor& x, const at::Tensor& gate,
                                        const at::Tensor& gradient,
                                        const kernels::Fp8Rows& in_fp8 = {}) const;
  // Call it on the second layer. It frees `hidden`, and returns the gradients of `rows` and `gate`.
  std::pair<at::Tensor, at::Tensor> MlpBackward(const Linear& up, const at::Tensor& rows,
                                                const at::Tensor& hidden, const at::Tensor& gate,
                                                const at::Tensor& gradient) const;

  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;  // It is null if another tensor-parallel rank adds the bias.
  Adapter adapter_;
  bool allows_fp8_ = true;
};

}  // namespace dsv::model
