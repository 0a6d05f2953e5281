#include "attention/sparsity/measuring/tail_fit.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

namespace dsv::sparsity {
namespace {

// Each profile multiplies the earlier ones' weight by this.
constexpr double kDecay = 0.7;
// This pulls the gains towards zero, in directions about which the sample says little.
constexpr double kRidge = 0.01;
// The linear problem holds only near the current gains, so a profile moves each by at most this.
constexpr double kLongestStep = 1;

}  // namespace

TailFit::TailFit(const Options& options)
    : has_tail_(options.tail),
      kernel_options_(at::device(options.device).dtype(at::toOpMathType(options.dtype))),
      sums_(at::zeros({options.blocks, options.heads, 3, 4}, kernel_options_.dtype(at::kDouble))),
      smoothed_(at::zeros(sums_.sizes(), at::kDouble)),
      gains_(at::zeros({options.blocks, options.heads, 3}, at::kDouble)) {
  Refresh();
}

at::Tensor TailFit::Gains(const HeadSet& heads) const {
  return has_tail_ ? heads.Take(on_device_[heads.block]) : at::Tensor();
}

void TailFit::Add(const HeadSet& heads, int64_t pairs, const at::Tensor& equations) {
  sums_[heads.block]
      .narrow(0, heads.heads.front(), heads.size())
      .add_(equations.sum(0, false, at::kDouble), static_cast<double>(pairs));
}

void TailFit::Finish() {
  const at::Tensor latest = sums_.cpu();
  smoothed_.mul_(kDecay).add_(latest.where(latest.isfinite().all({2, 3}, true), 0));
  sums_.zero_();

  const at::Tensor matrix = smoothed_.narrow(3, 0, 3);
  const at::Tensor diagonal = matrix.diagonal(0, 2, 3);
  // The other terms keep the matrix regular if a gain has no effect, or the whole tail has none.
  const at::Tensor ridge = kRidge * diagonal + 1e-6 * diagonal.sum(2, true) + 1e-100;
  const at::Tensor best = at::linalg_solve(matrix + ridge.diag_embed(), smoothed_.narrow(3, 3, 1));
  gains_.add_((best.squeeze(3) - gains_).clamp(-kLongestStep, kLongestStep))
      .clamp_(at::tensor({-2.0, -0.5, 0.0}), at::tensor({3.0, 3.0, 1.25}));
  Refresh();
}

void TailFit::Forget() {
  smoothed_.zero_();
  gains_.zero_();
  Refresh();
}

// This makes a new tensor, since a pass whose backward half has yet to run holds the old one.
void TailFit::Refresh() {
  on_device_ = gains_.to(kernel_options_, /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace dsv::sparsity
