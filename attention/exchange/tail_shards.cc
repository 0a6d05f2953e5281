#include "attention/exchange/tail_shards.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <vector>

#include "attention/sparsity/device.h"
#include "kernels/runs.h"

namespace dsv::attention {
namespace {

using kernels::CeilDiv;
using kernels::kKeyRun;

int64_t RunsBeforeSegment(int64_t token, const mask::Mask& video) {
  int64_t runs = 0;
  for (const mask::Segment& segment : video.segments()) {
    if (segment.tokens.end <= token) runs += CeilDiv(segment.tokens.size(), kKeyRun);
  }
  return runs;
}

// Returns int64 [video tokens]: for each token, the index at which its segment starts.
at::Tensor SegmentStarts(const mask::Mask& video, at::Device device) {
  std::vector<int64_t> starts;
  for (const mask::Segment& segment : video.segments()) starts.push_back(segment.tokens.begin);
  const at::Tensor uploaded = sparsity::Upload(starts, device);
  const at::Tensor tokens = at::arange(video.tokens(), uploaded.options());
  return uploaded.index_select(
      0, at::searchsorted(uploaded, tokens, /*out_int32=*/false, /*right=*/true) - 1);
}

}  // namespace

TokenRange TailRuns(TokenRange tokens, const mask::Mask& video, int64_t cell) {
  tokens = tokens.Intersect({0, video.tokens()});
  if (tokens.size() == 0) return {};
  const TokenRange first = video[video.SegmentOf(tokens.begin)].tokens;
  const TokenRange last = video[video.SegmentOf(tokens.end - 1)].tokens;
  const int64_t begin = (tokens.begin - first.begin) / cell * cell;
  const int64_t end = std::min(CeilDiv(tokens.end - last.begin, cell) * cell, last.size());
  return {RunsBeforeSegment(first.begin, video) + begin / kKeyRun,
          RunsBeforeSegment(last.begin, video) + CeilDiv(end, kKeyRun)};
}

at::Tensor RunsInCell(const at::Tensor& key_places, const mask::Mask& video, int64_t cell) {
  static_assert(kernels::kCell / kKeyRun <= 256);
  const at::Tensor in_segment = key_places - SegmentStarts(video, key_places.device()).to(at::kInt);
  return in_segment.remainder(cell).floor_divide(kKeyRun).to(at::kByte);
}

TailShard::TailShard(TokenRange shard, const mask::Mask& video, int64_t cell,
                     const at::Tensor& runs_in_cell) {
  const TokenRange runs = TailRuns(shard, video, cell);
  const at::TensorOptions integers = runs_in_cell.options().dtype(at::kLong);
  // The index of the run that each key would be in if the keys were not sorted.
  const at::Tensor in_segment =
      at::arange(video.tokens(), integers) - SegmentStarts(video, runs_in_cell.device());
  const at::Tensor unsorted_run = in_segment.remainder(kKeyRun).eq(0).cumsum(0) - 1;

  const at::Tensor first_of_cell = unsorted_run - in_segment.remainder(cell).floor_divide(kKeyRun);
  const at::Tensor own = first_of_cell.slice(0, shard.begin, shard.end) - runs.begin;
  run_of_key_ = runs_in_cell.narrow(1, 0, own.size(0)) + own.view({own.size(0), 1, 1});
  lengths_ = at::zeros({RunsBeforeSegment(video.tokens(), video)}, integers)
                 .index_add_(0, unsorted_run, at::ones_like(unsorted_run))
                 .slice(0, runs.begin, runs.end)
                 .view({runs.size(), 1, 1});
}

at::Tensor TailShard::IndexFor(const at::Tensor& rows) const {
  return run_of_key_.expand({-1, -1, -1, rows.size(3)});
}

at::Tensor TailShard::PartialMeans(const at::Tensor& rows) const {
  const at::Tensor exact =
      rows.narrow(1, 0, run_of_key_.size(1)).to(at::toOpMathType(rows.scalar_type()));
  const at::Tensor sums =
      at::zeros({rows.size(0), runs(), rows.size(2), rows.size(3)}, exact.options());
  return sums.scatter_add_(1, IndexFor(rows), exact).div_(lengths_).to(rows.scalar_type());
}

void TailShard::AddGradient(const at::Tensor& means_gradient,
                            const at::Tensor& rows_gradient) const {
  rows_gradient.narrow(1, 0, run_of_key_.size(1))
      .add_((means_gradient / lengths_).gather(1, IndexFor(rows_gradient)));
}

}  // namespace dsv::attention
