#include "attention/sparsity/measuring/error_profile.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace dsv::sparsity {
namespace {

// The error is measured at every third density of a KeptCurve, and interpolated in between.
constexpr int kStride = 3;
constexpr int kMeasured = (KeptCurve::kPoints - 1) / kStride + 1;
// Each noise band's errors include the sum over all bands with this weight, to help rare bands.
constexpr double kPooledWeight = 0.1;
// Equal errors can differ by this fraction once they have been summed, since sums vary in order.
constexpr double kRoundingError = 1e-6;

// Builds a curve from `shares`, the squared relative errors at the measured densities. The errors'
// fourth roots are interpolated, because those roots are nearly linear in log(density).
KeptCurve Interpolate(const double* shares) {
  KeptCurve curve;
  for (int point = 0; point < KeptCurve::kPoints; ++point) {
    const int below = std::min(point / kStride, kMeasured - 2);
    // A group always selects its own keys, so the lowest densities all have one error. That error
    // starts to fall at an unknown point before the next measured density, so assume the latest.
    const bool only_own_keys =
        below > 0 && std::abs(shares[below] - shares[0]) <= kRoundingError * shares[0];
    double fraction = static_cast<double>(point - below * kStride) / kStride;
    if (only_own_keys) fraction = std::floor(fraction);
    const double root =
        std::lerp(std::pow(shares[below], 0.25), std::pow(shares[below + 1], 0.25), fraction);
    curve.kept[point] = KeptCurve::Rounded(1 - std::pow(root, 4));
  }
  return curve;
}

// `sums` is [blocks, heads, 1 + densities]: the squared output, then the squared error at each
// density.
std::vector<KeptCurve> CurvesOf(const at::Tensor& sums, bool of_own_output = false) {
  const at::Tensor outputs = sums.narrow(2, 0, 1);
  if (!outputs.any().item<bool>()) return {};
  const at::Tensor shares = (sums.slice(2, 1) / (of_own_output ? outputs : outputs.mean(1, true)))
                                .nan_to_num(0, 0, 0)
                                .contiguous();
  std::vector<KeptCurve> curves;
  for (int64_t first = 0; first < shares.numel(); first += kMeasured) {
    curves.push_back(Interpolate(shares.const_data_ptr<double>() + first));
  }
  return curves;
}

}  // namespace

ErrorProfile::ErrorProfile(const Options& options)
    : max_tokens_(options.max_tokens),
      sums_(at::zeros({kSizeClasses, kAnyNoise + 1, options.blocks, options.heads, 2 + kMeasured},
                      at::device(options.device).dtype(at::kDouble))),
      latest_(at::zeros(sums_.slice(-1, 1).sizes(), at::kDouble)),
      smoothed_(latest_.narrow(1, 0, kNoiseBands).clone(at::MemoryFormat::Contiguous)) {}

std::vector<double> ErrorProfile::Densities() {
  std::vector<double> densities(kMeasured);
  for (int i = 0; i < kMeasured; ++i) densities[i] = KeptCurve::PointDensity(i * kStride);
  return densities;
}

void ErrorProfile::Add(const HeadSet& heads, int64_t tokens, int64_t pairs,
                       std::span<const double> noise_levels, const at::Tensor& squared_errors) {
  const at::Tensor counted = at::constant_pad_nd(squared_errors, {1, 0}, 1);
  for (int64_t clip = 0; clip < squared_errors.size(0); ++clip) {
    sums_[SizeClass(tokens, max_tokens_)][BandOf(noise_levels, clip)][heads.block]
        .narrow(0, heads.heads.front(), heads.size())
        .add_(counted[clip], static_cast<double>(pairs));
  }
}

void ErrorProfile::Finish(double decay) {
  const at::Tensor sums = sums_.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
  sums_.zero_();
  sums.masked_fill_(sums.isfinite().all(-1, true).logical_not(), 0);
  // Outputs can be many times larger at one noise level than at another. Every curve includes data
  // from all bands, so without rescaling the band with the largest outputs would dominate.
  const at::Tensor block_sums = sums.sum(-2, /*keepdim=*/true);
  const at::Tensor scale = block_sums.narrow(-1, 0, 1) / block_sums.narrow(-1, 1, 1);
  latest_ = sums.slice(-1, 1) * scale.nan_to_num(0, 0, 0);
  for (int size = 0; size < kSizeClasses; ++size) {
    if (!latest_[size].any().item<bool>()) continue;
    smoothed_[size].mul_(decay).add_(latest_[size].narrow(0, 0, kNoiseBands));
    smoothed_[size][0].add_(latest_[size][kAnyNoise]);
  }
}

at::Tensor ErrorProfile::Smoothed(ClipKind kind) const {
  int size = kind.size;
  while (size + 1 < kSizeClasses && !smoothed_[size].any().item<bool>()) ++size;
  const at::Tensor pooled = smoothed_[size].sum(0);
  return kind.band == kAnyNoise ? pooled : smoothed_[size][kind.band] + kPooledWeight * pooled;
}

std::vector<KeptCurve> ErrorProfile::Curves(ClipKind kind) const {
  return CurvesOf(Smoothed(kind));
}

std::vector<KeptCurve> ErrorProfile::PooledCurves() const {
  return CurvesOf(smoothed_.sum(at::IntArrayRef{0, 1}));
}

std::vector<KeptCurve> ErrorProfile::LatestCurves(ClipKind kind) const {
  return CurvesOf(latest_[kind.size][kind.band]);
}

std::vector<KeptCurve> ErrorProfile::OwnCurves(ClipKind kind) const {
  return CurvesOf(Smoothed(kind), /*of_own_output=*/true);
}

NamedTensors ErrorProfile::State() const {
  return {{"errors", smoothed_[0]}, {"errors_of_smaller_clips", smoothed_.slice(0, 1)}};
}

void ErrorProfile::AssignToSize(int size) {
  // Version 1 checkpoints hold unscaled sums. Rescale them to weigh as much as one clip of `size`.
  const double pairs = std::pow(static_cast<double>(max_tokens_ >> size), 2);
  const at::Tensor outputs = smoothed_[0].narrow(-1, 0, 1).sum(0).mean(1, /*keepdim=*/true);
  const at::Tensor profile = smoothed_[0] * (pairs / outputs).nan_to_num(0, 0, 0);
  smoothed_.zero_()[size].copy_(profile);
}

}  // namespace dsv::sparsity
