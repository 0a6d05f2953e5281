#include "attention/sparsity/dense_attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/runs.h"
#include "kernels/tensors.h"

namespace dsv::sparsity {
namespace {

using at::SDPBackend;
constexpr double kNoDropout = 0;
constexpr bool kNotCausal = false;

SDPBackend ChooseBackend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& bias) {
  // The GPU kernels need a head size that is a multiple of 8. scaled_dot_product_attention pads
  // other sizes, but this file calls the kernels directly.
  if (query.is_cuda() && query.size(3) % 8 != 0) return SDPBackend::math;
  // Some kernels support fewer shapes in the backward pass. ATen checks those limits only if an
  // input requires a gradient, so `probe` is made to require one.
  const at::AutoGradMode expect_backward(true);
  const at::Tensor probe = query.is_inference() ? query : query.detach().requires_grad_();
  return static_cast<SDPBackend>(
      at::_fused_sdp_choice(probe, key, value, kernels::IfDefined(bias)));
}

// Returns `tensor` with the given strides, copying it if necessary. The GPU kernels assume that the
// output and its gradient have the same strides as the output had in the forward pass.
at::Tensor WithStrides(const at::Tensor& tensor, at::IntArrayRef strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) {
      return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
    }
  }
  return tensor.as_strided(tensor.sizes(), strides);
}

at::Tensor Logits(const at::Tensor& query, const at::Tensor& key, const at::Tensor& bias) {
  const at::Tensor logits = query.matmul(key.mT()) / std::sqrt(query.size(3));
  return bias.defined() ? logits + bias : logits;
}

at::Tensor Widened(const at::Tensor& rows) { return rows.to(at::toOpMathType(rows.scalar_type())); }

// Concatenates two sets of keys, with the memory layout [batch, tokens, heads, dim].
at::Tensor JoinKeys(const at::Tensor& first, const at::Tensor& last) {
  return at::cat({first.transpose(1, 2), last.transpose(1, 2).to(first.dtype())}, 1)
      .transpose(1, 2);
}

// Pads `bias`, an additive mask for only the last keys, with leading zeros to cover every key. The
// GPU kernels require each row of the result to be aligned in memory.
at::Tensor ForEveryKey(const at::Tensor& bias, const at::Tensor& key) {
  if (!bias.defined()) return bias;
  constexpr int64_t kAlignment = 16;
  const int64_t keys = key.size(2);
  const int64_t spare = kernels::CeilDiv(keys, kAlignment) * kAlignment - keys;
  return at::constant_pad_nd(bias, {keys - bias.size(3), spare}).narrow(3, 0, keys);
}

// Returns whether to force FlashAttention because there are few queries, as in a caption. Attention
// for so few queries takes about a millisecond, but cuDNN takes over 0.1 s to build an execution
// plan for each new shape, and captions have many lengths. FlashAttention needs no plan, and can
// keep the whole GPU busy with few queries.
bool PrefersFlash(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  constexpr int64_t kMostQueries = 1024;
  constexpr int64_t kFewestKeysPerQuery = 8;
  if (query.size(2) > std::min(kMostQueries, key.size(2) / kFewestKeysPerQuery)) return false;
  const SDPBackend unmasked = ChooseBackend(query, key, value, {});
  return unmasked == SDPBackend::cudnn_attention || unmasked == SDPBackend::flash_attention;
}

// Expands the bias over heads and queries, since the memory-efficient kernel does not broadcast it.
at::Tensor ForEveryQuery(const at::Tensor& bias, const at::Tensor& query) {
  return bias.defined() ? bias.expand({-1, query.size(1), query.size(2), -1}) : bias;
}

kernels::AttentionGradients CudnnBackward(const at::Tensor& output_gradient,
                                          const at::Tensor& query, const at::Tensor& key,
                                          const at::Tensor& value, const at::Tensor& output,
                                          const DenseState& state) {
  // PyTorch 2.11 caches cuDNN's execution plans by the arguments' bytes, but ignores the strides of
  // the output's gradient. If other code calls scaled_dot_product_attention with the same shapes
  // and other strides, the later call gets a wrong gradient. A dropout probability of -0.0 drops
  // nothing, but differs bitwise from 0.0, so the calls below get separate cache entries.
  constexpr double kOwnPlans = -0.0;
  const auto of_keys = [&](int64_t begin, int64_t end) {
    const at::Tensor bias =
        state.key_bias.defined() ? state.key_bias.slice(3, begin, end) : at::Tensor();
    return at::_scaled_dot_product_cudnn_attention_backward(
        output_gradient, query, key.slice(2, begin, end), value.slice(2, begin, end), output,
        state.log_sum_exp, state.random_seed, state.random_offset, bias, at::Tensor(), at::Tensor(),
        query.size(2), end - begin, kOwnPlans, kNotCausal);
  };
  // cuDNN 9.19 has a bug when its last tile of 128 keys is exactly half full. cuDNN gives the
  // missing keys a logit of 0, so their softmax weight overflows if a query's real logits are all
  // very low. To avoid a half-full tile, the keys are then split between two calls.
  constexpr int64_t kTile = 128;
  const int64_t keys = key.size(2);
  const int64_t cut = keys % kTile == kTile / 2 ? keys - kTile / 4 : keys;
  const auto [of_query, of_key, of_value] = of_keys(0, cut);
  if (cut == keys) return {of_query, of_key, of_value};
  const auto [more_of_query, of_last_keys, of_last_values] = of_keys(cut, keys);
  return {of_query.add_(more_of_query), JoinKeys(of_key, of_last_keys),
          JoinKeys(of_value, of_last_values)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> MathBackward(
    const at::Tensor& output_gradient, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& probabilities) {
  const at::Tensor logit_gradient =
      probabilities *
      (output_gradient.matmul(value.mT()) - (output_gradient * output).sum(-1, true)) /
      std::sqrt(query.size(3));
  return {logit_gradient.matmul(key), logit_gradient.mT().matmul(query),
          probabilities.mT().matmul(output_gradient)};
}

// Runs the kernel `state.backend`. `state.key_bias` must cover every key, or be undefined.
at::Tensor Forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                   DenseState& state) {
  using std::ignore;
  const std::optional<at::Tensor> bias = kernels::IfDefined(state.key_bias);
  at::Tensor output;
  auto results_of_fused = std::tie(output, state.log_sum_exp, ignore, ignore, ignore, ignore,
                                   state.random_seed, state.random_offset, ignore);
  if (state.backend == SDPBackend::cudnn_attention) {
    results_of_fused = at::_scaled_dot_product_cudnn_attention(query, key, value, bias,
                                                               /*compute_log_sumexp=*/true);
  } else if (state.backend == SDPBackend::flash_attention && query.is_cpu()) {
    std::tie(output, state.log_sum_exp) = at::_scaled_dot_product_flash_attention_for_cpu(
        query, key, value, kNoDropout, kNotCausal, bias);
  } else if (state.backend == SDPBackend::flash_attention) {
    results_of_fused = at::_scaled_dot_product_flash_attention(query, key, value);
  } else if (state.backend == SDPBackend::efficient_attention) {
    std::tie(output, state.log_sum_exp, state.random_seed, state.random_offset) =
        at::_scaled_dot_product_efficient_attention(
            query, key, value, kernels::IfDefined(ForEveryQuery(state.key_bias, query)),
            /*compute_log_sumexp=*/true);
  } else {
    output = Logits(query, key, state.key_bias).softmax(-1).matmul(value);
  }
  state.output_strides = output.strides().vec();
  return output;
}

kernels::AttentionGradients Backward(const at::Tensor& output_gradient, const at::Tensor& query,
                                     const at::Tensor& key, const at::Tensor& value,
                                     const at::Tensor& output, const DenseState& state) {
  const at::Tensor out = WithStrides(output, state.output_strides);
  const at::Tensor out_gradient = WithStrides(output_gradient, state.output_strides);
  const at::Tensor none;
  kernels::AttentionGradients gradients;
  auto results = std::tie(gradients.query, gradients.key, gradients.value);
  if (state.backend == SDPBackend::cudnn_attention) {
    gradients = CudnnBackward(out_gradient, query, key, value, out, state);
  } else if (state.backend == SDPBackend::flash_attention && query.is_cpu()) {
    results = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        out_gradient, query, key, value, out, state.log_sum_exp, kNoDropout, kNotCausal,
        kernels::IfDefined(state.key_bias));
  } else if (state.backend == SDPBackend::flash_attention) {
    results = at::_scaled_dot_product_flash_attention_backward(
        out_gradient, query, key, value, out, state.log_sum_exp, none, none, query.size(2),
        key.size(2), kNoDropout, kNotCausal, state.random_seed, state.random_offset);
  } else if (state.backend == SDPBackend::efficient_attention) {
    std::tie(gradients.query, gradients.key, gradients.value, std::ignore) =
        at::_scaled_dot_product_efficient_attention_backward(
            out_gradient, query, key, value, ForEveryQuery(state.key_bias, query), out,
            state.log_sum_exp, state.random_seed, state.random_offset, kNoDropout,
            {true, true, true, false});
  } else {
    results = MathBackward(out_gradient, query, key, value, out,
                           Logits(query, key, state.key_bias).softmax(-1));
  }
  return gradients;
}

}  // namespace

at::Tensor KeyBias(const at::Tensor& mask, const at::Tensor& key) {
  // A bias of minus infinity could give NaN, since a tile of keys may hold nothing but padding.
  constexpr double kHidden = -3e4;
  return at::zeros({key.size(0), 1, 1, mask.size(1)}, key.options())
      .masked_fill_(~mask.unsqueeze(1).unsqueeze(1), kHidden);
}

at::Tensor DenseAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          DenseState& state) {
  const int64_t unmasked = key.size(2) - (state.key_bias.defined() ? state.key_bias.size(3) : 0);
  if (unmasked == 0 || !PrefersFlash(query, key, value)) {
    state.key_bias = ForEveryKey(state.key_bias, key);
    state.backend = ChooseBackend(query, key, value, state.key_bias);
    return Forward(query, key, value, state);
  }
  // FlashAttention takes no mask, so it gets only the keys that cannot be padding. Attention to the
  // remaining keys is computed with plain matrix products. The two outputs are then added, each
  // weighted by its keys' share of the softmax's denominator.
  state.backend = SDPBackend::flash_attention;
  state.bias_of_last_keys = std::exchange(state.key_bias, {});
  at::Tensor output = Forward(query, key.slice(2, 0, unmasked), value.slice(2, 0, unmasked), state);
  if (unmasked == key.size(2)) return output;
  const at::Tensor logits =
      Logits(Widened(query), Widened(key.slice(2, unmasked)), state.bias_of_last_keys);
  const at::Tensor of_first = state.log_sum_exp.unsqueeze(3);
  const at::Tensor of_all = at::logaddexp(of_first, logits.logsumexp(3, /*keepdim=*/true));
  output.copy_(output * (of_first - of_all).exp() +
               (logits - of_all).exp().matmul(Widened(value.slice(2, unmasked))));
  of_first.copy_(of_all);
  return output;
}

kernels::AttentionGradients DenseAttentionBackward(const at::Tensor& output_gradient,
                                                   const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value,
                                                   const at::Tensor& output,
                                                   const DenseState& state) {
  const at::Tensor& bias = state.bias_of_last_keys;
  if (!bias.defined()) return Backward(output_gradient, query, key, value, output, state);
  const int64_t unmasked = key.size(2) - bias.size(3);
  const kernels::AttentionGradients first =
      Backward(output_gradient, query, key.slice(2, 0, unmasked), value.slice(2, 0, unmasked),
               output, state);
  const at::Tensor queries = Widened(query);
  const at::Tensor last_keys = Widened(key.slice(2, unmasked));
  const auto [of_query, of_key, of_value] = MathBackward(
      Widened(output_gradient), queries, last_keys, Widened(value.slice(2, unmasked)),
      Widened(output), (Logits(queries, last_keys, bias) - state.log_sum_exp.unsqueeze(3)).exp());
  return {first.query.add_(of_query), JoinKeys(first.key, of_key), JoinKeys(first.value, of_value)};
}

std::string_view DenseAttentionPath(const at::Tensor& query) {
  switch (ChooseBackend(query, query, query, {})) {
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
