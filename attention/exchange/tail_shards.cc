#include "attention/exchange/tail_shards.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "kernels/selection.h"

namespace dsv::attention {
namespace {

using kernels::kKeyRun;

// [the shard's runs, 1, 1]: how many tokens each has in the whole clip.
at::Tensor RunLengths(TokenRange shard, int64_t tokens, at::Device device) {
  const TokenRange runs = TailRuns(shard, tokens);
  const at::Tensor starts =
      at::arange(runs.begin, runs.end, at::device(device).dtype(at::kLong)) * kKeyRun;
  return (tokens - starts).clamp_max(kKeyRun).view({runs.size(), 1, 1});
}

}  // namespace

TokenRange TailRuns(TokenRange shard, int64_t tokens) {
  shard = shard.Intersect({0, tokens});
  if (shard.size() == 0) return {};
  return {shard.begin / kKeyRun, kernels::CeilDiv(shard.end, kKeyRun)};
}

at::Tensor TailShares(const at::Tensor& all_rows, TokenRange shard, int64_t tokens) {
  shard = shard.Intersect({0, tokens});
  const at::Tensor rows = all_rows.narrow(1, 0, shard.size());
  if (shard.size() == 0) return rows.contiguous();
  const TokenRange runs = TailRuns(shard, tokens);
  const int64_t before = shard.begin - runs.begin * kKeyRun;
  const int64_t after = runs.end * kKeyRun - shard.end;
  const at::Tensor whole_runs =
      before + after == 0 ? rows : at::constant_pad_nd(rows, {0, 0, 0, 0, before, after});
  const at::Tensor sums = whole_runs.unflatten(1, {runs.size(), kKeyRun})
                              .sum(2, false, at::toOpMathType(rows.scalar_type()));
  return (sums / RunLengths(shard, tokens, rows.device())).to(rows.scalar_type()).contiguous();
}

at::Tensor TailSharesBackward(const at::Tensor& gradient, TokenRange shard, int64_t tokens) {
  const int64_t in_grid = shard.Intersect({0, tokens}).size();
  at::Tensor rows = gradient;
  if (in_grid > 0) {
    rows = (gradient / RunLengths(shard, tokens, gradient.device()))
               .repeat_interleave(kKeyRun, 1)
               .narrow(1, shard.begin % kKeyRun, in_grid);
  }
  return at::constant_pad_nd(rows, {0, 0, 0, 0, 0, shard.size() - in_grid});
}

}  // namespace dsv::attention
