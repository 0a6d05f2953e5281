// What passes between the two passes of self-attention.

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace dsv::attention {

struct KeptAttention;

// All that Backward needs besides the inputs, which the caller may recompute: so attention's own
// forward pass never runs twice.
struct AttentionRecord {
  at::Tensor output;                          // [batch, local tokens, heads, head_dim]
  std::shared_ptr<const KeptAttention> kept;  // Log-sum-exps, selections and fetched rows.
};

struct InputGradients {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

}  // namespace dsv::attention
