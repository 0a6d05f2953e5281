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
  // During the warm-up, this computes the budgets that the sparse stage would have after its ramp
  // (the gradual fall in density at its start).
  const double ramp_progress = stages_.warmed_up ? stages_.RampProgress(options_) : 1;
  allotments_.resize(options_.FollowsError() ? ClipKind::kCount : 1);
  for (int index = 0; index < std::ssize(allotments_); ++index) {
    const ClipKind kind = ClipKind::At(index);
    const HeadCurves heads = {
        profiler_.heads(), options_.FollowsError() ? errors_.Curves(kind) : errors_.PooledCurves()};
    const double tolerance =
        options_.rule == BudgetRule::kGradient ? checks_.Tolerance(kind) : options_.tolerance;
    const int64_t tokens = std::max<int64_t>(1, options_.max_tokens >> kind.size);
    Allotment& allotment = allotments_[index];
    allotment.heads = Allot(options_, heads, {Geometry(tokens), tolerance, ramp_progress});
    allotment.error = ErrorLeft(allotment.heads, heads);
  }
}

// Evaluates the current budgets on the latest profile. They were set before that profile's queries
// were drawn, so the result is not biased in their favour.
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

std::vector<int64_t> Controller::BudgetedKeyCounts(int64_t block, int64_t tokens, int band) const {
  const KeyGeometry geometry = Geometry(tokens);
  std::vector<int64_t> counts(options_.heads, kDenseHead);
  // A group always selects the keys of its own tokens. In a small clip, that can already be too
  // dense for sparse attention to pay.
  if (geometry.LeastDensity() > options_.dense_above) return counts;
  const std::vector<HeadBudget>& budgets = AllotmentOf(KindOf(tokens, band)).heads;
  for (int64_t head = 0; head < options_.heads; ++head) {
    const HeadBudget& budget = budgets[block * options_.heads + head];
    if (!budget.dense) counts[head] = geometry.KeyCount(budget.density);
  }
  return counts;
}

std::vector<int64_t> Controller::KeyCounts(int64_t block, int64_t tokens, int band) const {
  TORCH_CHECK_INDEX(block >= 0 && block < options_.blocks, "block is ", block, "; the model has ",
                    options_.blocks);
  if (!sparse()) return std::vector<int64_t>(options_.heads, kDenseHead);
  return BudgetedKeyCounts(block, tokens, band);
}

std::vector<int64_t> Controller::TrialKeyCounts(int64_t block, int64_t tokens, int band) const {
  if (checks_.MeasuresRounding()) return std::vector<int64_t>(options_.heads, tokens);
  return BudgetedKeyCounts(block, tokens, band);
}

bool Controller::CheckIsDue() const {
  if (profiler_.tokens() == 0 || !HasSparseHeads()) return false;
  double density = 0;
  for (const HeadBudget& budget : budgets()) density += budget.density;
  density /= static_cast<double>(budgets().size());
  return checks_.Due(stages_, RelativeStepTime(options_, TypicalTokens(), 1) /
                                  RelativeStepTime(options_, TypicalTokens(), density));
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
                                          const at::Tensor& key_features, const TokenGrid& grid,
                                          const std::vector<int64_t>& key_counts) const {
  return SelectPattern(scorer_.Score(heads, queries, key_features, grid, group_size()), queries,
                       heads.Take(key_counts), Geometry(grid.tokens()));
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
      // Each mean starts at a dense head's value, so only the sparse bands need to adjust it.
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
