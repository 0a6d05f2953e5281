#include "attention/sparsity/dense_attention.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <cmath>
#include <tuple>

namespace dsv::sparsity {
namespace {

using at::SDPBackend;
constexpr double kNoDropout = 0;
constexpr bool kNotCausal = false;

SDPBackend ChooseBackend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  // ATen pads such heads before it calls a GPU kernel.
  if (query.is_cuda() && query.size(3) % 8 != 0) return SDPBackend::math;
  // Some kernels take fewer shapes backward, which ATen checks only if it expects that pass.
  const at::AutoGradMode expect_backward(true);
  return static_cast<SDPBackend>(
      at::_fused_sdp_choice(query.detach().requires_grad_(), key, value));
}

// The GPU kernels assume that the output, and its gradient, lie as their forward pass left it.
at::Tensor WithStrides(const at::Tensor& tensor, at::IntArrayRef strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) {
      return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
    }
  }
  return tensor.as_strided(tensor.sizes(), strides);
}

at::Tensor Probabilities(const at::Tensor& query, const at::Tensor& key) {
  return (query.matmul(key.mT()) / std::sqrt(query.size(3))).softmax(-1);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> MathBackward(const at::Tensor& output_gradient,
                                                            const at::Tensor& query,
                                                            const at::Tensor& key,
                                                            const at::Tensor& value,
                                                            const at::Tensor& output) {
  const at::Tensor probabilities = Probabilities(query, key);
  const at::Tensor logit_gradient =
      probabilities *
      (output_gradient.matmul(value.mT()) - (output_gradient * output).sum(-1, true)) /
      std::sqrt(query.size(3));
  return {logit_gradient.matmul(key), logit_gradient.mT().matmul(query),
          probabilities.mT().matmul(output_gradient)};
}

}  // namespace

at::Tensor DenseAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          DenseState& state) {
  using std::ignore;
  state.backend = ChooseBackend(query, key, value);
  at::Tensor output;
  auto results_of_fused = std::tie(output, state.log_sum_exp, ignore, ignore, ignore, ignore,
                                   state.random_seed, state.random_offset, ignore);
  if (state.backend == SDPBackend::cudnn_attention) {
    results_of_fused = at::_scaled_dot_product_cudnn_attention(query, key, value, std::nullopt,
                                                               /*compute_log_sumexp=*/true);
  } else if (state.backend == SDPBackend::flash_attention && query.is_cpu()) {
    std::tie(output, state.log_sum_exp) =
        at::_scaled_dot_product_flash_attention_for_cpu(query, key, value);
  } else if (state.backend == SDPBackend::flash_attention) {
    results_of_fused = at::_scaled_dot_product_flash_attention(query, key, value);
  } else if (state.backend == SDPBackend::efficient_attention) {
    std::tie(output, state.log_sum_exp, state.random_seed, state.random_offset) =
        at::_scaled_dot_product_efficient_attention(query, key, value, std::nullopt,
                                                    /*compute_log_sumexp=*/true);
  } else {
    output = Probabilities(query, key).matmul(value);
  }
  state.output_strides = output.strides().vec();
  return output;
}

kernels::AttentionGradients DenseAttentionBackward(const at::Tensor& output_gradient,
                                                   const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value,
                                                   const at::Tensor& output,
                                                   const DenseState& state) {
  const at::Tensor out = WithStrides(output, state.output_strides);
  const at::Tensor out_gradient = WithStrides(output_gradient, state.output_strides);
  const at::Tensor none;
  kernels::AttentionGradients gradients;
  auto results = std::tie(gradients.query, gradients.key, gradients.value);
  if (state.backend == SDPBackend::cudnn_attention) {
    results = at::_scaled_dot_product_cudnn_attention_backward(
        out_gradient, query, key, value, out, state.log_sum_exp, state.random_seed,
        state.random_offset, none, none, none, query.size(2), key.size(2), kNoDropout, kNotCausal);
  } else if (state.backend == SDPBackend::flash_attention && query.is_cpu()) {
    results = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        out_gradient, query, key, value, out, state.log_sum_exp, kNoDropout, kNotCausal);
  } else if (state.backend == SDPBackend::flash_attention) {
    results = at::_scaled_dot_product_flash_attention_backward(
        out_gradient, query, key, value, out, state.log_sum_exp, none, none, query.size(2),
        key.size(2), kNoDropout, kNotCausal, state.random_seed, state.random_offset);
  } else if (state.backend == SDPBackend::efficient_attention) {
    std::tie(gradients.query, gradients.key, gradients.value, std::ignore) =
        at::_scaled_dot_product_efficient_attention_backward(
            out_gradient, query, key, value, none, out, state.log_sum_exp, state.random_seed,
            state.random_offset, kNoDropout, {true, true, true, false});
  } else {
    results = MathBackward(out_gradient, query, key, value, out);
  }
  return gradients;
}

std::string_view DenseAttentionPath(const at::Tensor& query) {
  switch (ChooseBackend(query, query, query)) {
    case SDPBackend::cudnn_attention:
      return "cudnn";
    case SDPBackend::flash_attention:
      return "flash";
    case SDPBackend::efficient_attention:
      return "efficient";
    default:
      return "math";
  }
}

}  // namespace dsv::sparsity
