#include "attention/sparsity/measuring/profiler.h"

#include <ATen/ATen.h>

#include <cmath>

namespace dsv::sparsity {
namespace {

// The columns of `sums_`. The columns before kLoss are also in `smoothed_`, and so in checkpoints.
constexpr int64_t kWeight = 0;
constexpr int64_t kTokens = 1;
constexpr int64_t kSparsity = 2;
constexpr int64_t kCurve = 3;
constexpr int64_t kHalvedCurve = kCurve + KeptCurve::kPoints;
constexpr int64_t kFullRankCurve = kHalvedCurve + KeptCurve::kPoints;
constexpr int64_t kLoss = kFullRankCurve + KeptCurve::kPoints;
constexpr int64_t kKeyUnions = kLoss + 1;

// Each new profile multiplies the weight of earlier profiles by this factor. The factor is lower
// than the DSV paper's, because profiles here are many steps apart.
constexpr double kDecay = 0.7;

KeptCurve ReadCurve(const double* sums, double weight) {
  KeptCurve curve;
  for (int point = 0; point < KeptCurve::kPoints; ++point) {
    curve.kept[point] = KeptCurve::Rounded(sums[point] / weight);
  }
  return curve;
}

}  // namespace

Profiler::Profiler(const Options& options)
    : sums_(at::zeros({options.blocks, options.heads, kKeyUnions + options.union_levels},
                      at::device(options.device).dtype(at::kDouble))),
      smoothed_(at::zeros({options.blocks, options.heads, kLoss}, at::kDouble)),
      heads_(options.blocks * options.heads) {}

void Profiler::Add(const HeadSet& heads, int64_t tokens, int64_t pairs,
                   const Measurement& measurement) {
  const at::Tensor sums = sums_[heads.block].narrow(0, heads.heads.front(), heads.size());
  const auto size = static_cast<double>(tokens);
  const auto weight = static_cast<double>(pairs);
  const auto clips = static_cast<double>(measurement.curve.size(0));
  sums.select(1, kWeight).add_(weight * clips);
  sums.select(1, kTokens).add_(weight * clips * size);
  const auto add = [&](int64_t column, const at::Tensor& values) {
    if (!values.defined()) return;
    const at::Tensor total = values.sum(0, false, at::kDouble).view({heads.size(), -1});
    sums.narrow(1, column, total.size(1)).add_(total, weight);
  };
  add(kSparsity, measurement.sparsity);
  add(kCurve, measurement.curve);
  add(kHalvedCurve, measurement.halved_curve);
  add(kFullRankCurve, measurement.full_rank_curve);
  add(kLoss, measurement.predictor_loss);
  add(kKeyUnions, measurement.key_unions);
}

void Profiler::Finish() {
  at::Tensor sums = sums_.to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  sums_.zero_();
  sums.masked_fill_(sums.isfinite().all(-1, true).logical_not(), 0);
  smoothed_.mul_(kDecay).add_(sums.narrow(-1, 0, kLoss));
  Refresh();

  const int64_t columns = sums.size(-1);
  const double* row = sums.const_data_ptr<double>();
  for (HeadProfile& head : heads_) {
    if (row[kWeight] > 0) head.predictor_loss = row[kLoss] / row[kWeight];
    head.key_unions.clear();
    for (int64_t column = kKeyUnions; column < columns && row[column] > 0; ++column) {
      head.key_unions.push_back(row[column] / row[kWeight]);
    }
    row += columns;
  }
}

void Profiler::Refresh() {
  tokens_ = 0;
  const double* row = smoothed_.const_data_ptr<double>();
  for (HeadProfile& head : heads_) {
    if (const double weight = row[kWeight]; weight > 0) {
      tokens_ = std::llround(row[kTokens] / weight);
      head.seen = true;
      head.sparsity = row[kSparsity] / weight;
      head.curve = ReadCurve(row + kCurve, weight);
      head.halved_curve = ReadCurve(row + kHalvedCurve, weight);
      head.full_rank_curve = ReadCurve(row + kFullRankCurve, weight);
    } else {
      head = {};
    }
    row += kLoss;
  }
}

void Profiler::AdoptHalvedGroups() {
  smoothed_.narrow(-1, kCurve, KeptCurve::kPoints)
      .copy_(smoothed_.narrow(-1, kHalvedCurve, KeptCurve::kPoints).clone());
  Refresh();
}

void Profiler::Forget() {
  smoothed_.zero_();
  Refresh();
}

}  // namespace dsv::sparsity
