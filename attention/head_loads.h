// Builds the inputs of layout::Policy, which decides how attention's work is divided among ranks.

#pragma once

#include <vector>

#include "attention/layout/policy.h"
#include "attention/self_attention.h"

namespace dsv::attention {

// Returns each head's density (fraction of keys attended to) in the next step, on a clip of typical
// size. `band_shares` is the fraction of clips in each range of noise levels, and may be empty.
layout::HeadLoads LoadsOf(const sparsity::Controller& controller,
                          const std::vector<double>& band_shares);

// Returns self-attention's sizes. The caller must set the result's `clips`, `global_tokens` and
// `kept_row_bytes`. `controller` is null if attention is always dense.
layout::AttentionShape ShapeOf(const SelfAttentionOptions& options,
                               const sparsity::Controller* controller);

}  // namespace dsv::attention
