#include "attention/exchange/tail_shards.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "kernels/runs.h"

namespace dsv::attention {

using kernels::CeilDiv;
using kernels::kKeyRun;

TokenRange TailRuns(TokenRange shard, int64_t tokens, int64_t cell) {
  shard = shard.Intersect({0, tokens});
  if (shard.size() == 0) return {};
  return {shard.begin / cell * cell / kKeyRun,
          CeilDiv(std::min(CeilDiv(shard.end, cell) * cell, tokens), kKeyRun)};
}

TailShard::TailShard(TokenRange shard, int64_t tokens, int64_t cell,
                     const at::Tensor& runs_in_cell) {
  const TokenRange runs = TailRuns(shard, tokens, cell);
  shard = shard.Intersect({0, tokens});
  const at::TensorOptions integers = runs_in_cell.options().dtype(at::kLong);
  const at::Tensor first_runs =
      at::arange(shard.begin, shard.end, integers).floor_divide(cell) * (cell / kKeyRun);
  run_of_key_ = runs_in_cell.narrow(1, 0, shard.size()) +
                (first_runs - runs.begin).view({shard.size(), 1, 1});
  lengths_ = (tokens - at::arange(runs.begin, runs.end, integers) * kKeyRun)
                 .clamp_max(kKeyRun)
                 .view({runs.size(), 1, 1});
}

at::Tensor TailShard::IndexFor(const at::Tensor& rows) const {
  return run_of_key_.expand({-1, -1, -1, rows.size(3)});
}

at::Tensor TailShard::Shares(const at::Tensor& rows) const {
  const at::Tensor exact =
      rows.narrow(1, 0, run_of_key_.size(1)).to(at::toOpMathType(rows.scalar_type()));
  const at::Tensor sums =
      at::zeros({rows.size(0), runs(), rows.size(2), rows.size(3)}, exact.options());
  return sums.scatter_add_(1, IndexFor(rows), exact).div_(lengths_).to(rows.scalar_type());
}

void TailShard::AddGradient(const at::Tensor& of_shares, const at::Tensor& of_rows) const {
  of_rows.narrow(1, 0, run_of_key_.size(1))
      .add_((of_shares / lengths_).gather(1, IndexFor(of_rows)));
}

}  // namespace dsv::attention
