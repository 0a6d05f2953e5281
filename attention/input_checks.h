// These functions validate SelfAttention's arguments, and throw c10::Error if an argument is
// invalid. Returned tensors are detached from autograd, and have a contiguous last dimension.

#pragma once

#include "attention/execution/executor.h"
#include "attention/self_attention.h"

namespace dsv::attention {

// `tensor` must be [batch, tokens, heads, head_dim]. `name` appears in the error message.
at::Tensor CheckedTensor(const SelfAttentionOptions& options, const char* name,
                         const at::Tensor& tensor, int64_t batch, int64_t tokens, int64_t heads);

// `queries` and `keys` are the numbers of query tokens and key tokens that this rank must have.
LocalInputs CheckedInputs(const SelfAttentionOptions& options, const LocalInputs& inputs,
                          int64_t queries, int64_t keys);

// Checks that `block` is in range, and that the sizes in `sequence` match the batch in `query`.
void CheckCall(const SelfAttentionOptions& options, int64_t block, const Sequence& sequence,
               const at::Tensor& query);

// Throws if the sparsity setting `selector` is `window` while the attention mask `video` is causal
// or has several packed clips. `controller` may be null.
void CheckSelector(const sparsity::Controller* controller, const mask::Mask& video);

}  // namespace dsv::attention
