#include "attention/input_checks.h"

#include <ATen/ATen.h>

#include "kernels/tensors.h"

namespace dsv::attention {

at::Tensor CheckedTensor(const SelfAttentionOptions& options, const char* name,
                         const at::Tensor& tensor, int64_t batch, int64_t tokens, int64_t heads) {
  const std::array<int64_t, 4> shape = {batch, tokens, heads, options.head_dim};
  TORCH_CHECK(tensor.sizes() == at::IntArrayRef(shape) && tensor.scalar_type() == options.dtype,
              "self-attention's ", name, " is ", tensor.scalar_type(), " ", tensor.sizes(),
              "; it must be ", options.dtype, " ", at::IntArrayRef(shape));
  return tensor.stride(3) == 1 ? tensor.detach() : tensor.detach().contiguous();
}

LocalInputs CheckedInputs(const SelfAttentionOptions& options, const LocalInputs& inputs,
                          int64_t queries, int64_t keys) {
  const int64_t batch = inputs.query.size(0);
  const int64_t key_heads = inputs.key.dim() == 4 ? inputs.key.size(2) : options.heads;
  TORCH_CHECK_VALUE(key_heads > 0 && options.heads % key_heads == 0, "self-attention's key has ",
                    key_heads, " heads; their number must divide the query's ", options.heads);
  return {CheckedTensor(options, "query", inputs.query, batch, queries, options.heads),
          CheckedTensor(options, "key", inputs.key, batch, keys, key_heads),
          CheckedTensor(options, "value", inputs.value, batch, keys, key_heads)};
}

void CheckCall(const SelfAttentionOptions& options, int64_t block, const Sequence& sequence,
               const at::Tensor& query) {
  TORCH_CHECK_INDEX(block >= 0 && block < options.blocks, "block is ", block, "; the model has ",
                    options.blocks);
  TORCH_CHECK_VALUE(query.dim() == 4 && query.size(0) > 0, "self-attention's query is ",
                    query.sizes(),
                    "; it must be [batch, tokens, heads, head_dim], with at least one clip");
  TORCH_CHECK_VALUE(sequence.global_tokens >= 0, "there are ", sequence.global_tokens,
                    " global tokens; there must be at least 0");
  TORCH_CHECK_VALUE(sequence.noise_levels.empty() ||
                        std::ssize(sequence.noise_levels) == query.size(0) * sequence.video.size(),
                    "there are ", sequence.noise_levels.size(), " noise levels for ", query.size(0),
                    " clips of ", sequence.video.size(), " segments");
  if (!sequence.global_mask.defined()) return;
  kernels::CheckTensor("self-attention", "the global tokens' mask", sequence.global_mask,
                       {query.size(0), sequence.global_tokens}, at::kBool, query.device());
}

void CheckSelector(const sparsity::Controller* controller, const mask::Mask& video) {
  const bool by_distance =
      controller != nullptr && controller->options().selector == sparsity::Selector::kWindow;
  TORCH_CHECK_VALUE(video.full() || !by_distance,
                    "the selector is window, which supports neither causal nor packed sequences; "
                    "use low_rank or full_rank");
}

}  // namespace dsv::attention
