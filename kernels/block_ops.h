// The memory-bound steps of a transformer block, each fused into one pass forward and one backward.
//
// All are differentiable. Activations are [batch, tokens, width] and keep their type; the
// arithmetic, and every other argument, is fp32 (fp64 for fp64 activations). bf16 on a GPU uses the
// fused kernels, and anything else uses the plain ATen versions in twins/.

#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/fp8.h"

namespace dsv::kernels {

// layer_norm(x) * gain + shift, where gain and shift are [batch, width].
at::Tensor ModulatedLayerNorm(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                              double epsilon);

// The norm's result, together with x for the residual connection. If the caller uses `residual` in
// place of x, the norm's backward kernel adds x's two gradients without an extra pass.
struct Branch {
  at::Tensor normed;
  at::Tensor residual;
  Fp8Rows fp8;  // QuantizeRows of `normed`, [batch * tokens, width], if asked for.
};
Branch LayerNormBranch(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                       double epsilon, bool fp8 = false);

// RMS norm over the whole width with `weight` [width], then rotary position embedding.
//
// `rotation` is [tokens, head_dim / 2, 2]: the cosine and sine by which each adjacent pair of
// channels is rotated, the same in every head. If it is undefined, nothing is rotated.
at::Tensor RmsNormRope(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& rotation,
                       double epsilon);

// x + gate * branch, where gate is [batch, width].
at::Tensor GatedResidual(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gate);

}  // namespace dsv::kernels
