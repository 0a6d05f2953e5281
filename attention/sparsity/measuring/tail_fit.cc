#include "attention/sparsity/measuring/tail_fit.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "attention/sparsity/budgeting/clip_kind.h"
#include "attention/sparsity/device.h"

namespace dsv::sparsity {
namespace {

// Each new profile multiplies the weight of earlier profiles in the same band by this factor.
constexpr double kDecay = 0.7;
// The total of all bands' equations is added to each band's equations with this weight, so that a
// band that has not been profiled yet still gets gains.
constexpr double kPooledWeight = 0.02;
// This ridge penalty pulls the gains towards zero where the sampled queries barely constrain them.
constexpr double kRidge = 0.01;
// The most that one profile may change a gain, since the linearisation holds only for small steps.
constexpr double kLongestStep = 1;
constexpr std::array<double, 3> kLeast = {-2, -0.5, 0};
constexpr std::array<double, 3> kMost = {3, 3, 1.25};

// Solves for one head's three gains by coordinate descent, keeping each between kLeast and kMost.
// `equations` is the 3 x 4 matrix [A | b], in row-major order.
void Solve(const double* equations, double* gains) {
  constexpr int kRounds = 50;
  const std::array<double, 3> start = {gains[0], gains[1], gains[2]};
  // `floor` prevents a division by zero, and keeps a gain at zero if the gain has no effect.
  const double floor = 1e-6 * (equations[0] + equations[5] + equations[10]) + 1e-100;
  for (int turn = 0; turn < 3 * kRounds; ++turn) {
    const int own = turn % 3;
    const double* row = equations + 4 * own;
    gains[own] = 0;
    const double best =
        (row[3] - std::inner_product(row, row + 3, gains, 0.0)) / ((1 + kRidge) * row[own] + floor);
    gains[own] = std::clamp(std::clamp(best, start[own] - kLongestStep, start[own] + kLongestStep),
                            kLeast[own], kMost[own]);
  }
}

}  // namespace

TailFit::TailFit(const Options& options)
    : has_tail_(options.tail),
      kernel_options_(at::device(options.device).dtype(at::toOpMathType(options.dtype))),
      sums_(at::zeros({kAnyNoise + 1, options.blocks, options.heads, 3, 4},
                      kernel_options_.dtype(at::kDouble))),
      smoothed_(at::zeros(sums_.sizes(), at::kDouble)),
      gains_(at::zeros({kAnyNoise + 1, options.blocks, options.heads, 3}, at::kDouble)) {
  Refresh();
}

at::Tensor TailFit::Gains(const HeadSet& heads, int64_t batch, int64_t segments,
                          std::span<const double> noise_levels) const {
  if (!has_tail_) return {};
  std::vector<int64_t> bands(batch * segments);
  for (int64_t at = 0; at < batch * segments; ++at) bands[at] = BandOf(noise_levels, at);
  const std::array<int64_t, 4> shape = {batch, segments, heads.size(), 3};
  if (bands.size() == 1) return heads.Take(on_device_[bands[0]][heads.block]).view(shape);
  const at::Tensor by_band =
      heads.Take(on_device_.select(1, heads.block).transpose(0, 1)).transpose(0, 1);
  return by_band.index_select(0, Upload(bands, by_band.device())).view(shape);
}

void TailFit::Add(const HeadSet& heads, int64_t pairs, std::span<const double> noise_levels,
                  const at::Tensor& equations) {
  for (int64_t clip = 0; clip < equations.size(0); ++clip) {
    sums_[BandOf(noise_levels, clip)][heads.block]
        .narrow(0, heads.heads.front(), heads.size())
        .add_(equations[clip], static_cast<double>(pairs));
  }
}

void TailFit::Finish() {
  at::Tensor latest = sums_.cpu();
  latest = latest.where(latest.isfinite().all({3, 4}, true), 0);
  sums_.zero_();
  smoothed_.copy_(
      at::where(latest.ne(0).any({3, 4}, true), kDecay * smoothed_ + latest, smoothed_));

  const at::Tensor equations = smoothed_ + kPooledWeight * smoothed_.sum(0);
  for (int64_t head = 0; head < gains_.numel() / 3; ++head) {
    Solve(equations.const_data_ptr<double>() + 12 * head, gains_.data_ptr<double>() + 3 * head);
  }
  Refresh();
}

void TailFit::Forget() {
  smoothed_.zero_();
  gains_.zero_();
  Refresh();
}

// Refresh allocates a new tensor, because a pending backward pass may still need the old gains.
void TailFit::Refresh() {
  on_device_ = gains_.to(kernel_options_, /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace dsv::sparsity
