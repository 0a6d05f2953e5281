#include "attention/sparsity/budgeting/sensitivity.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace dsv::sparsity {
namespace {

// Indices of the fitted terms in the formula in sensitivity.h.
constexpr int kLevel = 0;
constexpr int kExponent = 1;
constexpr int kFirstSize = 2;
constexpr int kFirstBand = kFirstSize + kSizeClasses;
constexpr int kTerms = kFirstBand + kNoiseBands;

constexpr double kReferenceError = 0.05;
// The formula's exponent is 2 if the gradient's error is proportional to attention's error. In
// models that amplify attention's error, we have measured exponents as low as 0.8.
constexpr double kLeastExponent = 0.8;
constexpr double kMostExponent = 3;
// The initial and the lowest estimate of the variance of log(1 - cosine) between clips with the
// same attention error. A few cosines say little about that variance, so the initial estimate is
// the value measured on real footage.
constexpr double kUsualScatter = 0.65 * 0.65;
constexpr double kLeastScatter = 0.4 * 0.4;

at::Tensor ByTerm(double level, double exponent, double each_size, double each_band) {
  std::vector<double> terms = {level, exponent};
  terms.resize(kFirstBand, each_size);
  terms.resize(kTerms, each_band);
  return at::tensor(terms);
}

// Returns the factor that multiplies each term of the formula, for these clips and this error.
at::Tensor Factors(const KindCounts& clips, double error) {
  std::vector<double> factors(kTerms);
  factors[kLevel] = 1;
  factors[kExponent] = std::log(error / kReferenceError);
  const double total = std::reduce(clips.begin(), clips.end());
  for (int index = 0; index < ClipKind::kCount; ++index) {
    const ClipKind kind = ClipKind::At(index);
    factors[kFirstSize + kind.size] += clips[index] / total;
    if (kind.band != kAnyNoise) factors[kFirstBand + kind.band] += clips[index] / total;
  }
  return at::tensor(factors);
}

// Returns log(1 - cosine), with 1 - cosine at least 1e-4. A cosine even closer to 1 shows that more
// attention error is tolerable, but not how much more.
double LogLoss(double cosine) { return std::log(std::max(1 - cosine, 1e-4)); }

}  // namespace

Sensitivity::Sensitivity()
    : mean_(ByTerm(std::log(0.02), 1.7, 0, 0)),
      covariance_(ByTerm(2, 0.4, 0.5, 0.5).square().diag()),
      scatter_(at::tensor({kUsualScatter})) {}

void Sensitivity::Drift(int64_t steps, double age_ratio) {
  // `level` is the variance added to log(1 - cosine). Its first term lets 1 - cosine change about
  // 1.5-fold in 200 steps, and its second about 1.8-fold each time the run's step count doubles.
  const auto counted = static_cast<double>(std::min<int64_t>(steps, 400));
  const double level = 8e-4 * counted + 0.7 * std::pow(std::log(age_ratio), 2);
  covariance_.add_(ByTerm(level, 0, 1e-4 * counted, 1e-4 * counted).diag());
}

void Sensitivity::Add(const KindCounts& clips, double error, double cosine) {
  const at::Tensor factors = Factors(clips, error);
  const at::Tensor spread = covariance_.mv(factors);
  const auto scatter = scatter_.item<double>();
  const double variance = spread.dot(factors).item<double>() + scatter;
  // In a model that amplifies errors, an occasional clip has a very low cosine at any density.
  // Capping `surprise` at two standard deviations keeps that clip from dominating the fit.
  const double surprise =
      std::min(LogLoss(cosine) - mean_.dot(factors).item<double>(), 2 * std::sqrt(variance));
  mean_.add_(spread, surprise / variance);
  mean_[kExponent].clamp_(kLeastExponent, kMostExponent);
  covariance_.sub_(spread.outer(spread), 1 / variance);

  // A measurement that is further from the fit than expected raises the estimate of the variance
  // between clips, and a nearer measurement lowers it. The cap of 4 limits an outlier's effect.
  const double blamed = scatter * std::min(surprise * surprise / variance, 4.0);
  scatter_.fill_(std::max(kLeastScatter, std::lerp(scatter, blamed, 0.15)));
}

double Sensitivity::ErrorFor(ClipKind kind, double cosine, double deviations) const {
  const auto scatter = scatter_.item<double>();
  KindCounts clips{};
  clips[kind.index()] = 1;
  // The fit's uncertainty depends slightly on `error`, so `error` is found by iteration.
  double error = kReferenceError;
  for (int round = 0; round < 3; ++round) {
    const at::Tensor factors = Factors(clips, error);
    const double variance = covariance_.mv(factors).dot(factors).item<double>() + scatter;
    const double expected = mean_.dot(factors).item<double>() + deviations * std::sqrt(variance);
    error *= std::exp((LogLoss(cosine) - expected) / mean_[kExponent].item<double>());
    error = std::clamp(error, 1e-4, 1.0);
  }
  return error;
}

NamedTensors Sensitivity::State() const {
  return {{"sensitivity.mean", mean_},
          {"sensitivity.covariance", covariance_},
          {"sensitivity.scatter", scatter_}};
}

}  // namespace dsv::sparsity
