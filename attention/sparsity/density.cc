#include "attention/sparsity/density.h"

#include <algorithm>
#include <cmath>

namespace dsv::sparsity {
namespace {

constexpr double kPointsPerOctave = 4;

int64_t TailKeys(const KeyGeometry& geometry) { return geometry.tail ? geometry.runs : 0; }

}  // namespace

int64_t KeyGeometry::KeyCount(double density) const {
  // Adding 1e-6 keeps a product such as 99.9999999 from being truncated to 99.
  const auto attended = static_cast<int64_t>(density * static_cast<double>(tokens) + 1e-6);
  return std::clamp(attended - TailKeys(*this), std::min(group_size, tokens), tokens);
}

double KeyGeometry::Density(int64_t key_count) const {
  if (key_count == kDenseHead) return 1;
  return std::min(1.0, static_cast<double>(key_count + TailKeys(*this)) / tokens);
}

double KeptCurve::PointDensity(int point) {
  // The values are cached, because choosing the heads' densities takes millions of these calls.
  static const std::array<double, kPoints> kDensities = [] {
    std::array<double, kPoints> densities{};
    for (int i = 0; i < kPoints; ++i)
      densities[i] = std::exp2((i - (kPoints - 1)) / kPointsPerOctave);
    return densities;
  }();
  return kDensities[point];
}

KeptCurve KeptCurve::Uniform() {
  KeptCurve curve;
  for (int point = 0; point < kPoints; ++point) curve.kept[point] = PointDensity(point);
  return curve;
}

double KeptCurve::Rounded(double share) { return std::round(share * 0x1p24) * 0x1p-24; }

double KeptCurve::At(double density) const {
  if (density <= PointDensity(0)) return kept.front();
  const int below =
      std::min(kPoints - 2, static_cast<int>(kPoints - 1 + kPointsPerOctave * std::log2(density)));
  const double start = PointDensity(below);
  return std::lerp(kept[below], kept[below + 1],
                   (density - start) / (PointDensity(below + 1) - start));
}

double KeptCurve::DensityFor(double share) const {
  if (kept.front() >= share) return PointDensity(0);
  for (int point = 1; point < kPoints; ++point) {
    if (kept[point] < share) continue;
    return std::lerp(PointDensity(point - 1), PointDensity(point),
                     (share - kept[point - 1]) / (kept[point] - kept[point - 1]));
  }
  return 1;
}

}  // namespace dsv::sparsity
