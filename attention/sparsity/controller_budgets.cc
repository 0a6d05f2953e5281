// This part of the controller turns profiles and gradient checks into budgets, and budgets into the
// number of keys that each head selects. controller.h explains the terms.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "attention/sparsity/controller.h"

namespace dsv::sparsity {

const Controller::Allotment& Controller::AllotmentOf(ClipKind kind) const {
  return allotments_[options_.FollowsError() ? kind.index() : 0];
}

void Controller::UpdateBudgets() {
  // During the warm-up, compute the budgets that will apply once the densities have fully fallen.
  const double ramp_progress = stages_.warmed_up ? stages_.RampProgress(options_) : 1;
  allotments_.resize(options_.FollowsError() ? ClipKind::kCount : 1);
  for (int index = 0; index < std::ssize(allotments_); ++index) {
    const ClipKind kind = ClipKind::At(index);
    const HeadCurves heads = {
        profiler_.heads(), options_.FollowsError() ? errors_.Curves(kind) : errors_.PooledCurves()};
    const double tolerance = options_.rule == BudgetRule::kGradient
                                 ? checks_.Tolerance(stages_, kind)
                                 : options_.tolerance;
    const int64_t tokens = std::max<int64_t>(1, options_.max_tokens >> kind.size);
    Allotment& allotment = allotments_[index];
    allotment.heads = Allot(options_, heads, {Geometry(tokens), tolerance, ramp_progress});
    allotment.error = ErrorLeft(allotment.heads, heads);
  }
}

// Measures the error of attention's output at the current budgets, using only the latest profile.
// The budgets were set before that profile's queries were drawn, so the result is unbiased.
void Controller::MeasureError() {
  constexpr double kOvershoot = 1.5;
  std::optional<double> worst;
  bool overshoots = false;
  for (int size = 0; size < kSizeClasses; ++size) {
    double found = 0;
    double expected = 0;
    int bands = 0;
    for (int band = 0; band <= kAnyNoise; ++band) {
      const HeadCurves latest = {profiler_.heads(), errors_.LatestCurves({size, band})};
      if (latest.errors.empty()) continue;
      const Allotment& allotment = AllotmentOf({size, band});
      found += std::pow(ErrorLeft(allotment.heads, latest), 2);
      expected +=
          std::pow(options_.rule == BudgetRule::kError ? options_.tolerance : allotment.error, 2);
      ++bands;
    }
    if (bands == 0) continue;
    worst = std::max(worst.value_or(0), std::sqrt(found / bands));
    overshoots = overshoots || found > kOvershoot * kOvershoot * expected;
  }
  if (!worst) return;
  error_ = worst;
  overshoots_ = overshoots && options_.FollowsError();
}

bool Controller::HasSparseHeads() const {
  return std::ranges::any_of(allotments_, [](const Allotment& allotment) {
    return !std::ranges::all_of(allotment.heads, &HeadBudget::dense);
  });
}

KeyGeometry Controller::Geometry(const mask::Mask& video, const mask::Segment& segment) const {
  KeyGeometry geometry = {segment.VisibleKeys(), group_size(), options_.tail, /*runs=*/0};
  for (const TokenRange& range : segment.visible) {
    for (const mask::Segment& seen : video.SegmentsIn(range)) {
      geometry.runs += kernels::CeilDiv(seen.tokens.size(), kernels::kKeyRun);
    }
  }
  return geometry;
}

std::vector<int64_t> Controller::CountsFor(int64_t block, const KeyGeometry& geometry, int band,
                                           bool trial) const {
  TORCH_CHECK_INDEX(block >= 0 && block < options_.blocks, "block is ", block, "; the model has ",
                    options_.blocks);
  if (trial && checks_.MeasuresRounding())
    return std::vector<int64_t>(options_.heads, geometry.tokens);
  std::vector<int64_t> counts(options_.heads, kDenseHead);
  // A group always selects the keys of its own tokens. In a small clip, those keys alone can make
  // sparse attention slower than dense attention.
  if ((!trial && !sparse()) || geometry.LeastDensity() > options_.dense_above) return counts;
  const std::vector<HeadBudget>& budgets = AllotmentOf(KindOf(geometry.tokens, band)).heads;
  for (int64_t head = 0; head < options_.heads; ++head) {
    const HeadBudget& budget = budgets[block * options_.heads + head];
    if (!budget.dense) counts[head] = geometry.KeyCount(budget.density);
  }
  return counts;
}

std::vector<int64_t> Controller::KeyCounts(int64_t block, int64_t tokens, int band) const {
  return CountsFor(block, Geometry(tokens), band, /*trial=*/false);
}

std::vector<int64_t> Controller::TrialKeyCounts(int64_t block, int64_t tokens, int band) const {
  return CountsFor(block, Geometry(tokens), band, /*trial=*/true);
}

std::vector<int64_t> Controller::SegmentKeyCounts(int64_t block, const mask::Mask& video,
                                                  std::span<const double> noise_levels,
                                                  bool trial) const {
  const std::span<const mask::Segment> segments = video.SegmentsIn(video.queries());
  const int64_t first = video.SegmentOf(video.queries().begin);
  if (segments.size() == 1) {
    return CountsFor(block, Geometry(video, segments[0]), BandOf(noise_levels, first), trial);
  }

  // A head's choice between the dense and the sparse kernel affects the rounding in every segment,
  // and one segment's noise level must not affect another segment's output. The choice of kernel
  // therefore ignores the noise levels, and uses the budgets for kAnyNoise.
  const int64_t heads = options_.heads;
  std::vector<double> usual_pairs(heads);
  std::vector<bool> is_ever_sparse(heads);
  std::vector<int64_t> counts;
  for (int64_t index = 0; index < std::ssize(segments); ++index) {
    const KeyGeometry geometry = Geometry(video, segments[index]);
    const std::vector<int64_t> usual = CountsFor(block, geometry, kAnyNoise, trial);
    for (int64_t head = 0; head < heads; ++head) {
      usual_pairs[head] +=
          geometry.Density(usual[head]) * static_cast<double>(segments[index].Pairs());
      if (usual[head] != kDenseHead) is_ever_sparse[head] = true;
    }
    for (const int64_t count :
         CountsFor(block, geometry, BandOf(noise_levels, first + index), trial)) {
      counts.push_back(count == kDenseHead ? geometry.tokens : count);
    }
  }
  if (trial && checks_.MeasuresRounding()) return counts;
  const double most_pairs = options_.dense_above * static_cast<double>(video.Pairs());
  for (size_t i = 0; i < counts.size(); ++i) {
    if (!is_ever_sparse[i % heads] || usual_pairs[i % heads] > most_pairs) counts[i] = kDenseHead;
  }
  return counts;
}

bool Controller::CheckIsDue() const {
  return profiler_.tokens() > 0 && HasSparseHeads() && checks_.Due(stages_);
}

void Controller::AddCheck(const KindCounts& clips, double cosine) {
  const double total = std::reduce(clips.begin(), clips.end());
  if (total == 0 || !std::isfinite(cosine)) return;
  double squared_error = 0;
  for (int index = 0; index < ClipKind::kCount; ++index) {
    squared_error += clips[index] / total * std::pow(AllotmentOf(ClipKind::At(index)).error, 2);
  }
  checks_.Add(stages_, clips, std::sqrt(squared_error), cosine);
  checked_ = true;
}

kernels::SparsePattern Controller::Select(const HeadSet& heads, const Queries& queries,
                                          const at::Tensor& key_features, const mask::Mask& video,
                                          const std::vector<int64_t>& key_counts,
                                          std::span<const double> noise_levels) const {
  const Scoring scoring = scorer_.Score(heads, queries, key_features, video, group_size());
  std::vector<int64_t> counts;
  if (scoring.segments.empty()) counts = heads.Take(key_counts);
  for (const kernels::QuerySegment& segment : scoring.segments.queries) {
    const int64_t row = video.SegmentOf(segment.first_key) - video.SegmentOf(video.queries().begin);
    for (const int64_t head : heads.heads)
      counts.push_back(key_counts.at(row * options_.heads + head));
  }
  kernels::SparsePattern pattern =
      SelectPattern(scoring, queries, std::move(counts), Geometry(video.tokens()));
  const std::vector<kernels::QuerySegment> segments = scoring.segments.OrWhole(0, 0).queries;
  std::vector<double> levels;
  for (size_t first = 0; first < noise_levels.size(); first += video.size()) {
    for (const kernels::QuerySegment& segment : segments) {
      levels.push_back(noise_levels[first + video.SegmentOf(segment.first_key)]);
    }
  }
  pattern.tail_gains = tail_fit_.Gains(heads, queries.rows.size(0), std::ssize(segments), levels);
  return pattern;
}

int64_t Controller::TypicalTokens() const {
  return profiler_.tokens() > 0 ? profiler_.tokens() : options_.max_tokens;
}

std::vector<HeadSummary> Controller::SummaryOfBand(int band) const {
  const std::vector<KeptCurve> errors = errors_.OwnCurves(KindOf(TypicalTokens(), band));
  std::vector<HeadSummary> heads;
  for (int64_t block = 0; block < options_.blocks; ++block) {
    for (const int64_t key_count : KeyCounts(block, TypicalTokens(), band)) {
      const HeadProfile& profile = profiler_.heads()[heads.size()];
      HeadSummary& head = heads.emplace_back(HeadSummary{.sparsity = profile.sparsity});
      if (key_count == kDenseHead) continue;
      head.dense = false;
      head.density = Geometry(TypicalTokens()).Density(key_count);
      head.kept_mass = profile.curve.At(head.density);
      head.key_unions = profile.key_unions;
      if (!errors.empty()) head.error = std::sqrt(1 - errors[heads.size() - 1].At(head.density));
    }
  }
  return heads;
}

std::vector<HeadSummary> Controller::Summary(std::span<const double> band_shares) const {
  if (band_shares.empty()) return SummaryOfBand(kAnyNoise);
  std::vector<HeadSummary> means(options_.blocks * options_.heads);
  for (int band = 0; band < std::ssize(band_shares); ++band) {
    const double share = band_shares[band];
    const std::vector<HeadSummary> heads = SummaryOfBand(band);
    for (size_t i = 0; i < heads.size(); ++i) {
      HeadSummary& mean = means[i];
      mean.sparsity = heads[i].sparsity;
      if (share == 0 || heads[i].dense) continue;
      // `mean` starts with a dense head's values, so only the bands where the head is sparse count.
      mean.density -= share * (1 - heads[i].density);
      mean.kept_mass -= share * (1 - heads[i].kept_mass);
      mean.error += share * heads[i].error;
      mean.dense = false;
      mean.key_unions = heads[i].key_unions;
    }
  }
  return means;
}

}  // namespace dsv::sparsity
