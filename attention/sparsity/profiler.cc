#include "attention/sparsity/profiler.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "attention/sparsity/device.h"
#include "kernels/selection.h"

namespace dsv::sparsity {
namespace {

// The columns of a head's sums. Those before kLoss are smoothed, and stored in checkpoints.
constexpr int64_t kWeight = 0;
constexpr int64_t kTokens = 1;
constexpr int64_t kSparsity = 2;
constexpr int64_t kCurve = 3;
constexpr int64_t kHalvedCurve = kCurve + MassCurve::kPoints;
constexpr int64_t kFullRankCurve = kHalvedCurve + MassCurve::kPoints;
constexpr int64_t kLoss = kFullRankCurve + MassCurve::kPoints;
constexpr int64_t kKeyUnions = kLoss + 1;

// What is left of the past after a profile. Profiles are far apart, so it is less than the paper's.
constexpr double kDecay = 0.7;

// Rounding keeps the order of a sum, which follows the rank count, from breaking a tie between
// heads.
MassCurve ReadCurve(const double* sums, double weight) {
  MassCurve curve;
  for (int point = 0; point < MassCurve::kPoints; ++point) {
    curve.kept[point] = std::round(sums[point] / weight * 0x1p24) * 0x1p-24;
  }
  return curve;
}

}  // namespace

QuerySample QuerySample::Draw(uint64_t seed, int64_t step, int64_t block, int64_t tokens,
                              int64_t group_size) {
  // The engine and the seed sequence are the same in every standard library; distributions are not.
  std::seed_seq seeds{seed, seed >> 32, static_cast<uint64_t>(step), static_cast<uint64_t>(block)};
  std::mt19937_64 random(seeds);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };

  const int64_t all_groups = kernels::CeilDiv(tokens, group_size);
  std::set<int64_t> groups;
  while (std::ssize(groups) < std::min(kGroups, all_groups)) groups.insert(below(all_groups));

  QuerySample sample;
  const int64_t half = group_size / 2;
  for (const int64_t group : groups) {
    const int64_t start = group * group_size;
    const int64_t first = start + below(std::min(group_size, tokens - start)) / half * half;
    for (int64_t i = 0; i < kQueriesPerGroup; ++i) {
      sample.queries.push_back(first + below(std::min(half, tokens - first)));
    }
  }
  return sample;
}

SampledAttention::SampledAttention(const QuerySample& sample, const at::Tensor& queries,
                                   const at::Tensor& keys)
    : probabilities_(HeadMatmul(queries / std::sqrt(queries.size(3)), keys.mT())
                         .softmax(-1, at::toOpMathType(keys.scalar_type()))
                         .unflatten(2, {-1, QuerySample::kQueriesPerGroup})) {
  for (size_t i = 0; i < sample.queries.size(); i += QuerySample::kQueriesPerGroup) {
    anchors_.push_back(sample.queries[i]);
  }
}

at::Tensor SampledAttention::Sparsity() const {
  constexpr double kCriticalMass = 0.9;
  constexpr int64_t kSortedPerGroup = 2;  // Sorting is the profile's main cost.
  const at::Tensor sorted =
      std::get<0>(probabilities_.narrow(3, 0, kSortedPerGroup).sort(-1, /*descending=*/true));
  const at::Tensor critical = (sorted.cumsum(-1) < kCriticalMass).sum(-1) + 1;
  return 1 - critical.to(at::kDouble).mean({2, 3}) / probabilities_.size(-1);
}

at::Tensor SampledAttention::KeptMass(const Scoring& scoring, const KeyGeometry& geometry) const {
  const at::Device device = probabilities_.device();
  const int64_t runs_per_group = geometry.group_size / kernels::kQueryRun;
  std::vector<int64_t> groups;
  std::vector<int64_t> runs;
  for (const int64_t anchor : anchors_) {
    groups.push_back(anchor / geometry.group_size);
    const int64_t first = groups.back() * runs_per_group;
    const int64_t end = std::min(first + runs_per_group, scoring.query_means.size(2));
    for (int64_t run = first; run < end; ++run) runs.push_back(run);
  }
  std::vector<int64_t> last_kept(MassCurve::kPoints);
  for (int point = 0; point < MassCurve::kPoints; ++point) {
    last_kept[point] = geometry.KeyCount(MassCurve::PointDensity(point)) - 1;
  }

  // Ranks keys as kernels::SelectKeys does: own tokens, then scores to eight bits, then by index.
  const at::Tensor own =
      at::arange(geometry.tokens, at::device(device).dtype(at::kLong))
          .floor_divide(geometry.group_size) == Upload(groups, device).unsqueeze(1);
  const at::Tensor scores =
      kernels::GroupScores(scoring.query_means.index_select(2, Upload(runs, device)), scoring.keys,
                           geometry.group_size, scoring.scale);
  const at::Tensor levels = scores.to(at::kFloat)
                                .view(at::kInt)
                                .bitwise_right_shift(16)
                                .clamp_min_(kernels::kLowestScoreBits)
                                .to(at::kShort)
                                .masked_fill_(own, INT16_MAX);
  const at::Tensor order = levels.argsort(/*stable=*/true, -1, /*descending=*/true);
  return probabilities_.mean(3).gather(-1, order).mean(2).cumsum(-1).index_select(
      -1, Upload(last_kept, device));
}

Profiler::Profiler(const Options& options)
    : sums_(at::zeros({options.blocks, options.heads, kKeyUnions + options.union_levels},
                      at::device(options.device).dtype(at::kDouble))),
      smoothed_(at::zeros({options.blocks, options.heads, kLoss}, at::kDouble)),
      heads_(options.blocks * options.heads) {}

void Profiler::Add(const HeadSet& heads, int64_t tokens, const Measurement& measurement) {
  const at::Tensor sums = sums_[heads.block].narrow(0, heads.heads.front(), heads.size());
  const auto size = static_cast<double>(tokens);
  const double weight = size * size;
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
  smoothed_.narrow(-1, kCurve, MassCurve::kPoints)
      .copy_(smoothed_.narrow(-1, kHalvedCurve, MassCurve::kPoints).clone());
  Refresh();
}

void Profiler::Forget() {
  smoothed_.zero_();
  Refresh();
}

}  // namespace dsv::sparsity
