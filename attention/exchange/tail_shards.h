// Sparse attention uses the "tail" to approximate the keys that a query did not select. The tail is
// the mean key and mean value of each run, which is a set of 64 similar keys. A rank that fetches
// only the selected keys cannot compute those means, so the ranks that own the keys compute the
// means with TailShard. A shard is the range of tokens that one rank owns.
//
// The runs are formed by sorting the keys within each cell. A cell is a fixed range of tokens
// inside one segment of the attention mask (see attention/mask/mask.h). If a cell spans several
// ranks' shards, each mean is the sum of those ranks' contributions.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "attention/mask/mask.h"

namespace dsv::attention {

using mask::TokenRange;

// Returns the indices of the runs in all cells that overlap `tokens`. `cell` is the number of
// tokens in a cell. Runs are numbered from the start of the video. Global tokens, such as text,
// follow the video and belong to no run.
TokenRange TailRuns(TokenRange tokens, const mask::Mask& video, int64_t cell);

// `key_places` is [batch, heads, video tokens], with each key's index after sorting. Returns uint8
// of the same shape, with the index of each key's run within its cell.
at::Tensor RunsInCell(const at::Tensor& key_places, const mask::Mask& video, int64_t cell);

class TailShard {
 public:
  // `runs_in_cell` is RunsInCell's result for this shard, as [batch, shard's tokens, heads, 1].
  TailShard(TokenRange shard, const mask::Mask& video, int64_t cell,
            const at::Tensor& runs_in_cell);

  int64_t runs() const { return lengths_.size(0); }
  // Takes keys or values as [batch, shard's tokens, heads, width], and returns their contribution
  // to each run's mean as a contiguous [batch, runs, heads, width].
  at::Tensor PartialMeans(const at::Tensor& rows) const;
  // The backward pass of PartialMeans. Takes the gradient of the means, and adds the gradient of
  // the keys or values to `rows_gradient`.
  void AddGradient(const at::Tensor& means_gradient, const at::Tensor& rows_gradient) const;

 private:
  at::Tensor IndexFor(const at::Tensor& rows) const;

  at::Tensor run_of_key_;  // Each key's run, counted from the shard's first run.
  at::Tensor lengths_;     // [runs, 1, 1]: each run's number of keys, over all ranks.
};

}  // namespace dsv::attention
