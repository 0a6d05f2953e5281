#include "attention/sparsity/measuring/sampled_attention.h"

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

// Each token has a key and a query. Returns, for each key, the place of its token's query, or -1 if
// `scoring` does not cover that query. The result broadcasts to [batch, heads, groups, keys].
at::Tensor PlacesOfKeys(const Scoring& scoring, const at::Tensor& keys) {
  const kernels::QuerySegment own = scoring.segments.OrWhole(keys.size(2), keys.size(2)).queries[0];
  const at::Tensor& known = scoring.groups.query_places;
  const at::Tensor places = known.defined()
                                ? known.unsqueeze(2)
                                : at::arange(own.places.size(), keys.options().dtype(at::kLong));
  return at::constant_pad_nd(places,
                             {own.first_key, keys.size(2) - own.first_key - own.places.size()}, -1);
}

}  // namespace

QuerySample QuerySample::Draw(uint64_t seed, int64_t step, int64_t block, int64_t tokens,
                              int64_t group_size) {
  // std::mt19937_64 and std::seed_seq give the same numbers in every C++ standard library.
  // std::uniform_int_distribution does not, so `below` takes a remainder instead.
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
                                   const at::Tensor& keys, const at::Tensor& order)
    : keys_(keys) {
  const at::Tensor places = Upload(sample.queries, queries.device());
  scaled_queries_ = (order.defined() ? kernels::InOrder(queries, order.index_select(2, places))
                                     : queries.index_select(2, places)) /
                    std::sqrt(queries.size(3));
  at::Tensor logits =
      HeadMatmul(scaled_queries_, keys.mT()).to(at::toOpMathType(keys.scalar_type()));
  log_sum_exp_ = logits.logsumexp(-1, true);
  probabilities_ =
      logits.sub_(log_sum_exp_).exp_().unflatten(2, {-1, QuerySample::kQueriesPerGroup});
  for (size_t i = 0; i < sample.queries.size(); i += QuerySample::kQueriesPerGroup) {
    anchors_.push_back(sample.queries[i]);
  }
}

at::Tensor SampledAttention::Sparsity() const {
  constexpr double kCriticalMass = 0.9;
  constexpr int64_t kSortedPerGroup = 2;  // Sorting is slow, so only a few queries are sorted.
  const at::Tensor sorted =
      std::get<0>(probabilities_.narrow(3, 0, kSortedPerGroup).sort(-1, /*descending=*/true));
  const at::Tensor critical = (sorted.cumsum(-1) < kCriticalMass).sum(-1) + 1;
  return 1 - critical.to(at::kDouble).mean({2, 3}) / probabilities_.size(-1);
}

at::Tensor SampledAttention::Ranking(const Scoring& scoring, int64_t group_size) const {
  const at::Device device = probabilities_.device();
  const int64_t runs_per_group = group_size / kernels::kQueryRun;
  std::vector<int64_t> groups;
  std::vector<int64_t> runs;
  for (const int64_t anchor : anchors_) {
    groups.push_back(anchor / group_size);
    const int64_t first = groups.back() * runs_per_group;
    const int64_t end = std::min(first + runs_per_group, scoring.query_means.size(2));
    for (int64_t run = first; run < end; ++run) runs.push_back(run);
  }

  // The ranking must match kernels::SelectKeys. The keys at a group's own positions come first. The
  // other keys follow by their scores, truncated to bf16, and the lower index wins a tie.
  const at::Tensor own =
      PlacesOfKeys(scoring, keys_).floor_divide(group_size) == Upload(groups, device).unsqueeze(1);
  const at::Tensor scores =
      kernels::GroupScores(scoring.query_means.index_select(2, Upload(runs, device)), scoring.keys,
                           group_size, scoring.scale);
  if (scoring.key_weights.defined()) scores.mul_(scoring.key_weights.unsqueeze(2));
  const at::Tensor levels =
      scores.to(at::kFloat)
          .view(at::kInt)
          .bitwise_right_shift(16)
          .clamp_(kernels::kLowestScoreBits, kernels::kLowestScoreBits + kernels::kScoreLevels - 2)
          .to(at::kShort)
          .masked_fill_(own, INT16_MAX);
  return levels.argsort(/*stable=*/true, -1, /*descending=*/true);
}

at::Tensor SampledAttention::KeptMass(const at::Tensor& ranking,
                                      const KeyGeometry& geometry) const {
  std::vector<int64_t> last_kept(KeptCurve::kPoints);
  for (int point = 0; point < KeptCurve::kPoints; ++point) {
    last_kept[point] = geometry.KeyCount(KeptCurve::PointDensity(point)) - 1;
  }
  return probabilities_.mean(3)
      .gather(-1, ranking)
      .mean(2)
      .cumsum(-1)
      .index_select(-1, Upload(last_kept, ranking.device()));
}

}  // namespace dsv::sparsity
