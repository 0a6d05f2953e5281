// The results of SelfAttention's forward and backward passes; see self_attention.h.

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace dsv::attention {

struct KeptAttention;

// Holds everything that SelfAttention::Backward needs besides the queries, keys and values. With
// activation checkpointing, the caller keeps this record and recomputes only those three inputs, so
// attention's forward pass never runs twice.
struct AttentionRecord {
  at::Tensor output;                          // [batch, local tokens, heads, head_dim]
  std::shared_ptr<const KeptAttention> kept;  // Private state that only Backward reads.
};

struct InputGradients {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

}  // namespace dsv::attention
