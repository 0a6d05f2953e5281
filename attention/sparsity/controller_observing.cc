// This part of the controller trains the predictors and profiles the heads, both on a small sample
// of each clip's queries. Under a mask the sample comes from a few segments, each of which is
// measured against just the keys that it sees. A segment's visible pairs are its number of queries
// times that number of keys. controller.h explains the other terms.

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <random>

#include "attention/sparsity/controller.h"
#include "attention/sparsity/device.h"
#include "attention/sparsity/masked_attention.h"
#include "attention/sparsity/measuring/key_unions.h"
#include "attention/sparsity/measuring/sampled_output.h"

namespace dsv::sparsity {
namespace {

// Unselected keys are approximated by their means, with fitted corrections called the tail's gains
// (see tail_fit.h). Above this density, too few keys are unselected for a stable fit.
constexpr double kHighestFittedDensity = 0.4;

struct DrawnSegment {
  int64_t index = 0;
  int64_t pairs = 0;  // The sum of the visible pairs of all candidates in this segment's draw.
};

// Draws one segment from each size class, or one segment from the whole clip if `by_size` is false.
// A segment is drawn in proportion to its visible pairs. Every transformer block draws the same
// segments in a step, because setting the budgets compares the blocks' errors.
std::map<int, DrawnSegment> DrawSegments(const mask::Mask& video, const Options& options,
                                         int64_t step, bool by_size) {
  std::seed_seq seeds{options.seed, options.seed >> 32, static_cast<uint64_t>(step)};
  std::mt19937_64 random(seeds);
  std::map<int, DrawnSegment> drawn;
  for (int64_t index = 0; index < video.size(); ++index) {
    const int64_t pairs = video[index].Pairs();
    if (pairs == 0) continue;
    DrawnSegment& choice =
        drawn[by_size ? SizeClass(video[index].VisibleKeys(), options.max_tokens) : 0];
    choice.pairs += pairs;
    if (static_cast<int64_t>(random() % choice.pairs) < pairs) choice.index = index;
  }
  return drawn;
}

// Returns the `visible` keys or values for the `count` query heads that begin at head `start`. Each
// head of `rows` serves `sharing` query heads. If `sharing` is above 1, the `count` heads must all
// read the same head of `rows`.
at::Tensor SeenBy(const at::Tensor& rows, int64_t start, int64_t count, int64_t sharing,
                  std::span<const TokenRange> visible) {
  if (!rows.defined()) return rows;
  return TokensIn(rows.narrow(1, start / sharing, sharing == 1 ? count : 1), visible)
      .expand({-1, count, -1, -1});
}

}  // namespace

void Controller::Observe(int64_t block, int64_t first_head, const Observation& clips) {
  if (!observing()) return;
  const HeadSet heads = HeadSet::Consecutive(block, first_head, clips.query.size(1));
  for (const auto& [size, drawn] : DrawSegments(clips.video, options_, step_, profiling_)) {
    ObserveSegment(heads, clips, drawn.index, drawn.pairs);
  }
}

void Controller::ObserveSegment(const HeadSet& heads, const Observation& clips, int64_t index,
                                int64_t pairs) {
  const mask::Segment& segment = clips.video[index];
  const at::Tensor queries = clips.query.narrow(
      2, segment.tokens.begin - clips.video.queries().begin, segment.tokens.size());
  std::vector<double> levels;
  for (size_t at = index; at < clips.noise_levels.size(); at += clips.video.size()) {
    levels.push_back(clips.noise_levels[at]);
  }
  Observation part = {.video = clips.video.ViewOf(index), .noise_levels = levels};
  const auto sample =
      QuerySample::Draw(options_.seed, step_, heads.block, segment.tokens.size(), group_size());

  // Each head needs score matrices with up to a few hundred rows and a column for every key.
  // Processing a few heads at a time limits the peak memory.
  constexpr int64_t kMostKeyRows = 1 << 19;
  const int64_t at_once =
      std::max<int64_t>(1, kMostKeyRows / (queries.size(0) * part.video.tokens()));
  const int64_t sharing = heads.size() / clips.key.size(1);
  for (int64_t start = 0; start < heads.size();) {
    const int64_t count =
        std::min(at_once, sharing == 1 ? heads.size() - start : sharing - start % sharing);
    const HeadSet few = HeadSet::Consecutive(heads.block, heads.heads[start], count);
    part.query = queries.narrow(1, start, count);
    part.key = SeenBy(clips.key, start, count, sharing, segment.visible);
    part.value = SeenBy(clips.value, start, count, sharing, segment.visible);
    Measurement measurement;
    if (learning_) {
      const at::Tensor sampled =
          part.query.index_select(2, Upload(sample.queries, options_.device));
      measurement.predictor_loss = predictor_->Learn(few, sampled, part.key, profiling_);
    }
    if (profiling_) Profile(few, part, pairs, sample, std::move(measurement));
    start += count;
  }
}

// `clips` must hold the queries of just one segment, only the keys that this segment sees, and one
// noise level for each clip.
void Controller::Profile(const HeadSet& heads, const Observation& clips, int64_t pairs,
                         const QuerySample& sample, Measurement measurement) {
  const KeyGeometry geometry =
      Geometry(clips.video, clips.video.SegmentsIn(clips.video.queries())[0]);
  const at::Tensor features = scorer_.KeyFeatures(heads, clips.key);
  const Scoring scoring = scorer_.Score(heads, {clips.query}, features, clips.video, group_size());
  const SampledAttention exact(sample, clips.query, clips.key, scoring.groups.query_order);
  const at::Tensor ranking = exact.Ranking(scoring, group_size());
  measurement.sparsity = exact.Sparsity();
  measurement.curve = exact.KeptMass(ranking, geometry);
  const at::Tensor gains = tail_fit_.Gains(heads, clips.query.size(0), 1, clips.noise_levels);
  const SampledOutput output(exact, scoring, ranking, clips.value, gains);
  std::vector<int64_t> counts;
  for (const double density : ErrorProfile::Densities())
    counts.push_back(geometry.KeyCount(density));
  errors_.Add(heads, geometry.tokens, pairs, clips.noise_levels, output.SquaredErrors(counts));
  if (gains.defined()) {
    // The tail's best gains depend on the density, so each head's gains are fitted at its budget.
    counts.clear();
    for (int64_t clip = 0; clip < clips.query.size(0); ++clip) {
      const Allotment& own = AllotmentOf(KindOf(geometry.tokens, BandOf(clips.noise_levels, clip)));
      for (const int64_t head : heads.heads) {
        const double density = own.heads[heads.block * options_.heads + head].density;
        counts.push_back(geometry.KeyCount(std::min(density, kHighestFittedDensity)));
      }
    }
    tail_fit_.Add(heads, pairs, clips.noise_levels, output.NormalEquations(counts));
  }

  if (!sparse() && options_.selector == Selector::kLowRank && !options_.FollowsError()) {
    const Scoring full_rank = FullRankScoring(clips.query, clips.key, scoring);
    measurement.full_rank_curve = exact.KeptMass(exact.Ranking(full_rank, group_size()), geometry);
  }
  if (!sparse() && options_.may_halve_groups) {
    const KeyGeometry halved = {geometry.tokens, group_size() / 2, options_.tail, geometry.runs};
    // Only scores by distance (kWindow) depend on the group size and must be computed again.
    const Scoring of_halves =
        options_.selector == Selector::kWindow
            ? scorer_.Score(heads, {clips.query}, features, clips.video, halved.group_size)
            : scoring;
    measurement.halved_curve = exact.KeptMass(exact.Ranking(of_halves, halved.group_size), halved);
  }
  if (sparse() && options_.union_levels > 0) {
    measurement.key_unions = MeasureKeyUnions(heads, scoring, geometry.tokens);
  }
  profiler_.Add(heads, geometry.tokens, pairs, measurement);
}

at::Tensor Controller::MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring,
                                        int64_t tokens) const {
  std::vector<int64_t> key_counts = heads.Take(KeyCounts(heads.block, tokens));
  std::ranges::replace(key_counts, kDenseHead, tokens);
  return KeyUnionShares(KeysRead(SelectPattern(scoring, {}, key_counts, Geometry(tokens)), tokens),
                        tokens, options_.union_levels);
}

std::vector<at::Tensor> Controller::StepSums() const {
  std::vector<at::Tensor> sums;
  if (learning_) sums.push_back(predictor_->gradient());
  if (profiling_) sums.insert(sums.end(), {profiler_.sums(), errors_.sums(), tail_fit_.sums()});
  return sums;
}

}  // namespace dsv::sparsity
