#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/selecting/token_order.h"

namespace dsv::attention {

// This describes the tokens of each clip in a batch. The video's tokens come first, in the order
// that sparsity::TokenOrder gives. Any global tokens, such as text, follow them; these attend to
// every key, and every query attends to them. The whole sequence, global tokens included, is
// sharded over the context-parallel ranks.
struct Sequence {
  sparsity::TokenGrid grid;
  int64_t global_tokens = 0;
  // This is bool [batch, global_tokens] on the device, and the same on every rank. It is false for
  // padding, which no query attends to. It may be undefined if there is no padding.
  at::Tensor global_mask;
  // Each clip's diffusion noise level, from 0 (clean) to 1 (pure noise). The number of keys that a
  // head selects can depend on it. The list is empty if the levels are unknown.
  std::vector<double> noise_levels;

  int64_t tokens() const { return grid.tokens() + global_tokens; }
};

}  // namespace dsv::attention
