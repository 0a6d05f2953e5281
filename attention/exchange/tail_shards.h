// The tail's means of K and V, computed where the tokens are, for ranks that fetch selectively.
//
// A run's keys all lie in one cell, but that may lie on several ranks. Each then gives its own
// rows' share of every mean of the cell.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "attention/sparsity/token_range.h"

namespace dsv::attention {

using sparsity::TokenRange;

// The runs of the cells that `shard` has tokens in. The tail stands for the first `tokens` keys; a
// shard may hold global ones after those.
TokenRange TailRuns(TokenRange shard, int64_t tokens, int64_t cell);

class TailShard {
 public:
  // `runs_in_cell` is an integer [batch, the shard's tokens, heads, 1]: each key's run, counted
  // from the start of its cell.
  TailShard(TokenRange shard, int64_t tokens, int64_t cell, const at::Tensor& runs_in_cell);

  int64_t runs() const { return lengths_.size(0); }
  // [batch, the shard's tokens, heads, width] to [batch, runs, heads, width], contiguous.
  at::Tensor Shares(const at::Tensor& rows) const;
  // Adds to the rows' gradient, from that of their shares.
  void AddGradient(const at::Tensor& of_shares, const at::Tensor& of_rows) const;

 private:
  at::Tensor IndexFor(const at::Tensor& rows) const;

  at::Tensor run_of_key_;  // Among the shard's runs.
  at::Tensor lengths_;     // [runs, 1, 1]: how many keys each has in the whole clip.
};

}  // namespace dsv::attention
