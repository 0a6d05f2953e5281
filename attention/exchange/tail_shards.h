// The tail's means of K and V, computed where the tokens are, for ranks that fetch selectively.
//
// A run of 64 keys may lie on two ranks. Each then gives its own rows' share of the mean. `tokens`
// is how many keys the tail stands for; a shard may hold global ones after those.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "attention/exchange/token_range.h"

namespace dsv::attention {

// The runs that `shard` has tokens in.
TokenRange TailRuns(TokenRange shard, int64_t tokens);

// [batch, the shard's tokens, heads, width] to [batch, its runs, heads, width], contiguous.
at::Tensor TailShares(const at::Tensor& all_rows, TokenRange shard, int64_t tokens);

// The gradient of the rows, from that of their shares.
at::Tensor TailSharesBackward(const at::Tensor& gradient, TokenRange shard, int64_t tokens);

}  // namespace dsv::attention
