// These functions check what a caller gives to SelfAttention, and throw c10::Error if it is wrong.
// They return the tensors detached from autograd, with their last dimension contiguous.

#pragma once

#include "attention/execution/executor.h"
#include "attention/self_attention.h"

namespace dsv::attention {

// `tensor` must be [batch, tokens, heads, head_dim]. `name` is for the error's message.
at::Tensor CheckedTensor(const SelfAttentionOptions& options, const char* name,
                         const at::Tensor& tensor, int64_t batch, int64_t tokens, int64_t heads);

// `queries` and `keys` are the numbers of tokens that this rank must have of each.
LocalInputs CheckedInputs(const SelfAttentionOptions& options, const LocalInputs& inputs,
                          int64_t queries, int64_t keys);

// Checks the block's index, and that `sequence` suits the batch of clips in `query`.
void CheckCall(const SelfAttentionOptions& options, int64_t block, const Sequence& sequence,
               const at::Tensor& query);

// Checks that the way of selecting keys can serve the mask. `controller` may be null.
void CheckSelector(const sparsity::Controller* controller, const mask::Mask& video);

}  // namespace dsv::attention
