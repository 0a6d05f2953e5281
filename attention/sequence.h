#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/sparsity/selecting/token_order.h"

namespace dsv::attention {

// The tokens of a batch of clips: the video's, in token order, and then any global ones, such as
// text. Global tokens see every key and are seen by every query. Ranks share out the whole.
struct Sequence {
  sparsity::TokenGrid grid;
  int64_t global_tokens = 0;
  // bool [batch, global_tokens] on the device, the same on every rank: false for padding, which no
  // query sees. Undefined if there is none.
  at::Tensor global_mask;
  // For each clip, from 0 (clean) to 1 (noise); budgets follow it. Empty if unknown.
  std::vector<double> noise_levels;

  int64_t tokens() const { return grid.tokens() + global_tokens; }
};

}  // namespace dsv::attention
