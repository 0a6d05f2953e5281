// The tail stands in for the keys that a query did not select, with the mean key and value of each
// run of similar keys. A rank that fetches only selected keys cannot compute those means, so the
// owning ranks compute them with this.
//
// All keys of a run lie in one cell (a fixed range of tokens), but a cell may span several ranks.
// Each of those ranks then contributes its own rows' share to every mean of the cell.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "attention/sparsity/token_range.h"

namespace dsv::attention {

using sparsity::TokenRange;

// Returns the runs of all cells in which `shard` has tokens. The tail covers only the video's
// `tokens`; a shard may also have global tokens after those.
TokenRange TailRuns(TokenRange shard, int64_t tokens, int64_t cell);

class TailShard {
 public:
  // `runs_in_cell` is an integer tensor [batch, the shard's tokens, heads, 1]. It gives each key's
  // run, counted from the start of its cell.
  TailShard(TokenRange shard, int64_t tokens, int64_t cell, const at::Tensor& runs_in_cell);

  int64_t runs() const { return lengths_.size(0); }
  // Takes rows as [batch, the shard's tokens, heads, width], and returns their contribution to each
  // run's mean as a contiguous [batch, runs, heads, width].
  at::Tensor Shares(const at::Tensor& rows) const;
  // The backward pass of Shares. It adds the rows' gradient to `of_rows`.
  void AddGradient(const at::Tensor& of_shares, const at::Tensor& of_rows) const;

 private:
  at::Tensor IndexFor(const at::Tensor& rows) const;

  at::Tensor run_of_key_;  // Each key's run, counted from the shard's first run.
  at::Tensor lengths_;     // [runs, 1, 1]: each run's number of keys, over all ranks.
};

}  // namespace dsv::attention
