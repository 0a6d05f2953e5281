#include "attention/sparsity/controller.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "attention/sparsity/device.h"
#include "attention/sparsity/key_unions.h"
#include "kernels/selection.h"

namespace dsv::sparsity {
namespace {

// The sparse stage's steps are several times shorter, so it can afford to look less often.
struct Pace {
  int64_t learn_every;
  int64_t profile_every;
};
constexpr Pace kDensePace = {.learn_every = 1, .profile_every = 10};
constexpr Pace kSparsePace = {.learn_every = 16, .profile_every = 64};

// The predictors start far from their goal, and then have only to follow the model.
double LearningRate(bool sparse, int64_t stage_steps) {
  constexpr double kFirst = 0.2;
  constexpr double kLast = 0.05;
  if (sparse) return kLast;
  return std::max(kLast, kFirst / std::sqrt(1 + static_cast<double>(stage_steps) / 25));
}

// Density falls in a few stairs, since each change can bring a new layout.
constexpr double kRampStairs = 8;
// Of the mass that full-rank scores keep beyond chance, the share that a ready predictor keeps.
constexpr double kReadyShare = 0.9;
// Halved groups are slower, so they must keep this much more mass.
constexpr double kHalvingGain = 1.1;
// Kept mass below this share of its best is worth a warning.
constexpr double kWarningShare = 0.85;

constexpr double kStateVersion = 1;

Options Checked(const Options& options) {
  CheckOptions(options);
  return options;
}

std::string Percent(double share) { return std::to_string(std::lround(100 * share)) + "%"; }

}  // namespace

Controller::Controller(const Options& options)
    : options_(Checked(options)),
      predictor_(options.selector == Selector::kLowRank ? std::make_unique<Predictor>(options)
                                                        : nullptr),
      scorer_(options.selector, predictor_.get()),
      profiler_(options),
      progress_{.sparse = options.max_dense_steps == 0, .group_size = options.group_size} {
  UpdateBudgets();
}

void Controller::BeginStep(int64_t step) {
  const Pace& pace = sparse() ? kSparsePace : kDensePace;
  const int64_t done = progress_.stage_steps;
  const bool may_end_stage =
      !sparse() && (done + 1 == options_.min_dense_steps || done + 1 >= options_.max_dense_steps);
  step_ = step;
  profiling_ = done % pace.profile_every == 0 || may_end_stage || profiler_.tokens() == 0;
  // Heads no wider than the predictor are projected exactly from the start, where Adam would only
  // amplify rounding, which follows the rank count.
  const bool can_learn = predictor_ && options_.head_dim > Predictor::kRank;
  learning_ = can_learn && (done % pace.learn_every == 0 || profiling_);
}

void Controller::Observe(int64_t block, int64_t first_head, const at::Tensor& query,
                         const at::Tensor& key, const TokenGrid& grid) {
  if (!observing()) return;
  // A few heads at a time bound the score matrices, each a few hundred rows by all the keys.
  constexpr int64_t kMostKeyRows = 1 << 19;
  const int64_t at_once = std::max<int64_t>(1, kMostKeyRows / (key.size(0) * key.size(2)));
  for (int64_t start = 0; start < key.size(1); start += at_once) {
    const int64_t count = std::min(at_once, key.size(1) - start);
    ObserveHeads(HeadSet::Consecutive(block, first_head + start, count),
                 query.narrow(1, start, count), key.narrow(1, start, count), grid);
  }
}

void Controller::ObserveHeads(const HeadSet& heads, const at::Tensor& query, const at::Tensor& key,
                              const TokenGrid& grid) {
  const int64_t tokens = grid.tokens();
  const auto sample = QuerySample::Draw(options_.seed, step_, heads.block, tokens, group_size());
  const at::Tensor sampled = query.index_select(2, Upload(sample.queries, query.device()));
  Measurement measurement;
  if (learning_) measurement.predictor_loss = predictor_->Learn(heads, sampled, key, profiling_);
  if (!profiling_) return;

  const SampledAttention exact(sample, sampled, key);
  const at::Tensor features = scorer_.KeyFeatures(heads, key);
  const Scoring scoring = scorer_.Score(heads, {query}, features, grid, group_size());
  measurement.sparsity = exact.Sparsity();
  measurement.curve = exact.KeptMass(scoring, Geometry(tokens));
  if (!sparse() && predictor_) {
    measurement.full_rank_curve = exact.KeptMass(FullRankScoring(query, key), Geometry(tokens));
  }
  if (!sparse() && options_.may_halve_groups) {
    const KeyGeometry halved = {tokens, group_size() / 2, options_.tail};
    measurement.halved_curve =
        exact.KeptMass(scorer_.Score(heads, {query}, features, grid, halved.group_size), halved);
  }
  if (sparse() && options_.union_levels > 0) {
    measurement.key_unions = MeasureKeyUnions(heads, scoring, tokens);
  }
  profiler_.Add(heads, tokens, measurement);
}

at::Tensor Controller::MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring,
                                        int64_t tokens) const {
  std::vector<int64_t> key_counts = heads.Take(KeyCounts(heads.block, tokens));
  std::ranges::replace(key_counts, kDenseHead, tokens);
  return KeyUnionShares(kernels::SelectKeys(scoring.query_means, scoring.keys, key_counts,
                                            group_size(), 0, scoring.scale),
                        tokens, options_.union_levels);
}

std::vector<at::Tensor> Controller::StepSums() const {
  std::vector<at::Tensor> sums;
  if (learning_) sums.push_back(predictor_->gradient());
  if (profiling_) sums.push_back(profiler_.sums());
  return sums;
}

StepOutcome Controller::EndStep() {
  const bool learnt = std::exchange(learning_, false);
  const bool profiled = std::exchange(profiling_, false);
  StepOutcome outcome;
  if (learnt) predictor_->Update(LearningRate(sparse(), progress_.stage_steps));
  if (profiled) profiler_.Finish();
  if (learnt && profiled) {
    double total = 0;
    for (const HeadProfile& head : profiler_.heads()) total += head.predictor_loss;
    outcome.predictor_loss = total / static_cast<double>(profiler_.heads().size());
  }

  if (sparse() && progress_.stage_steps == 0 &&
      Geometry(options_.max_tokens).LeastDensity() > options_.dense_above) {
    outcome.warnings.push_back(c10::str(
        "every head stays dense: sparse attention does not pay on this device for clips of ",
        options_.max_tokens, " tokens; set dense_above to 1 to force it"));
  }

  const double ramp_before = RampProgress();
  ++progress_.stage_steps;
  if (!sparse()) EndDenseStageIfDue(profiled, outcome);
  outcome.heads_changed = profiled || RampProgress() != ramp_before;
  if (outcome.heads_changed) UpdateBudgets();
  if (profiled && RampProgress() == 1) WatchKeptMass(outcome);
  return outcome;
}

bool Controller::PredictorIsReady() const {
  const double density = std::max(options_.density, Geometry(options_.max_tokens).LeastDensity());
  const std::vector<HeadBudget> even(budgets_.size(), {.density = density, .dense = false});
  const double kept = MeanKeptMass(even, &HeadProfile::curve);
  const double full_rank = MeanKeptMass(even, &HeadProfile::full_rank_curve);
  return kept >= full_rank || kept - density >= kReadyShare * (full_rank - density);
}

void Controller::EndDenseStageIfDue(bool profiled, StepOutcome& outcome) {
  const int64_t steps = progress_.stage_steps;
  // Predictors that have seen nothing have learnt nothing.
  if (profiler_.tokens() == 0) return;
  const bool ready = profiled && (!predictor_ || PredictorIsReady());
  if (steps < options_.max_dense_steps && (!ready || steps < options_.min_dense_steps)) return;

  if (options_.may_halve_groups) {
    const std::vector<HeadBudget> budgets = Allot(1);
    const double kept = MeanKeptMass(budgets, &HeadProfile::curve);
    const double halved = MeanKeptMass(budgets, &HeadProfile::halved_curve);
    outcome.notes.push_back(c10::str("groups of ", group_size(), " keep ", Percent(kept),
                                     " of the attention mass, and groups of ", group_size() / 2,
                                     " keep ", Percent(halved)));
    if (halved >= kHalvingGain * kept) {
      progress_.group_size /= 2;
      profiler_.AdoptHalvedGroups();
    }
  }
  progress_.sparse = true;
  progress_.stage_steps = 0;
  outcome.notes.push_back(c10::str("attention goes sparse after ", steps, " dense steps",
                                   ready ? "" : ", the most allowed", ", with groups of ",
                                   group_size()));
}

// 0 in the dense stage, and 1 once the next step is at the target.
double Controller::RampProgress() const {
  if (!sparse()) return 0;
  if (progress_.stage_steps >= options_.ramp_steps) return 1;
  return std::ceil(kRampStairs * static_cast<double>(progress_.stage_steps + 1) /
                   static_cast<double>(options_.ramp_steps + 1)) /
         kRampStairs;
}

std::vector<HeadBudget> Controller::Allot(double ramp_progress) const {
  const SparseRange range = {Geometry(options_.max_tokens).LeastDensity(), options_.dense_above};
  std::vector<MassCurve> curves;
  curves.reserve(profiler_.heads().size());
  for (const HeadProfile& head : profiler_.heads()) curves.push_back(head.curve);
  if (options_.rule == BudgetRule::kMass) {
    return KeepMass(curves, std::lerp(1.0, options_.mass, ramp_progress), range);
  }
  const double density = std::pow(options_.density, ramp_progress);
  // With nothing measured, no head has a better claim than another.
  if (profiler_.tokens() == 0) return KeepMass(curves, density, range);
  return SpendBudget(curves, density, range);
}

void Controller::UpdateBudgets() {
  budgets_ = sparse() ? Allot(RampProgress()) : std::vector<HeadBudget>(profiler_.heads().size());
  for (size_t head = 0; head < budgets_.size(); ++head) {
    if (budgets_[head].KeptMass(profiler_.heads()[head].curve) < options_.min_kept_mass) {
      budgets_[head] = {};
    }
  }
}

double Controller::MeanKeptMass(const std::vector<HeadBudget>& budgets,
                                MassCurve HeadProfile::* curve) const {
  double total = 0;
  for (size_t head = 0; head < budgets.size(); ++head) {
    total += budgets[head].KeptMass(profiler_.heads()[head].*curve);
  }
  return total / static_cast<double>(budgets.size());
}

void Controller::WatchKeptMass(StepOutcome& outcome) {
  const double kept = MeanKeptMass(budgets_, &HeadProfile::curve);
  double& best = progress_.best_kept_mass;
  if (kept < kWarningShare * best) {
    outcome.warnings.push_back(c10::str("the attention mass on the selected keys fell from ",
                                        Percent(best), " to ", Percent(kept), " by step ", step_,
                                        "; if the loss suffers, raise density or min_kept_mass"));
    best = kept;
  }
  best = std::max(best, kept);
}

std::vector<int64_t> Controller::KeyCounts(int64_t block, int64_t tokens) const {
  TORCH_CHECK_INDEX(block >= 0 && block < options_.blocks, "block is ", block, "; the model has ",
                    options_.blocks);
  const KeyGeometry geometry = Geometry(tokens);
  std::vector<int64_t> counts(options_.heads, kDenseHead);
  // In a small clip a group's own tokens may be too many already.
  if (geometry.LeastDensity() > options_.dense_above) return counts;
  for (int64_t head = 0; head < options_.heads; ++head) {
    const HeadBudget& budget = budgets_[block * options_.heads + head];
    if (!budget.dense) counts[head] = geometry.KeyCount(budget.density);
  }
  return counts;
}

at::Tensor Controller::Select(const HeadSet& heads, const QuerySpan& queries,
                              const at::Tensor& key_features, const TokenGrid& grid) const {
  const Scoring scoring = scorer_.Score(heads, queries, key_features, grid, group_size());
  return kernels::SelectKeys(scoring.query_means, scoring.keys,
                             heads.Take(KeyCounts(heads.block, grid.tokens())), group_size(),
                             queries.first, scoring.scale);
}

int64_t Controller::TypicalTokens() const {
  return profiler_.tokens() > 0 ? profiler_.tokens() : options_.max_tokens;
}

std::vector<HeadSummary> Controller::Summary() const {
  std::vector<HeadSummary> heads;
  for (int64_t block = 0; block < options_.blocks; ++block) {
    for (const int64_t key_count : KeyCounts(block, TypicalTokens())) {
      const HeadProfile& profile = profiler_.heads()[heads.size()];
      HeadSummary& head = heads.emplace_back(HeadSummary{.sparsity = profile.sparsity});
      if (key_count == kDenseHead) continue;
      head.dense = false;
      head.density = Geometry(TypicalTokens()).Density(key_count);
      head.kept_mass = profile.curve.At(head.density);
      head.key_unions = profile.key_unions;
    }
  }
  return heads;
}

NamedTensors Controller::LiveState() const {
  NamedTensors state = profiler_.State();
  if (predictor_) state.merge(predictor_->State());
  return state;
}

NamedTensors Controller::State() const {
  NamedTensors state = LiveState();
  for (auto& [name, tensor] : state) {
    tensor = tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }
  state["progress"] = at::tensor(
      {kStateVersion, static_cast<double>(options_.selector), static_cast<double>(progress_.sparse),
       static_cast<double>(progress_.stage_steps), static_cast<double>(progress_.group_size),
       progress_.best_kept_mass, static_cast<double>(options_.tail)});
  return state;
}

void Controller::LoadState(const NamedTensors& state) {
  TORCH_CHECK(state.contains("progress") && state.contains("profile"),
              "the sparsity state lacks its progress or its profile");
  const at::Tensor stored = state.at("progress").to(at::kCPU, at::kDouble).flatten();
  TORCH_CHECK(stored.numel() == 7 && stored[0].item<double>() == kStateVersion,
              "the sparsity state is not of version ", kStateVersion);
  const bool same_selector = stored[1].item<int>() == static_cast<int>(options_.selector);
  const NamedTensors live = LiveState();
  for (const auto& [name, tensor] : live) {
    const auto found = state.find(name);
    TORCH_CHECK(found != state.end() || !same_selector, "the sparsity state lacks ", name);
    TORCH_CHECK(found == state.end() || found->second.sizes() == tensor.sizes(),
                "the sparsity state's ", name, " is ", found->second.sizes(),
                ", but this model's is ", tensor.sizes());
  }

  for (const auto& [name, tensor] : live) {
    if (state.contains(name)) tensor.copy_(state.at(name));
  }
  profiler_.Refresh();
  if (predictor_) predictor_->Refresh();
  progress_ = {.sparse = stored[2].item<bool>(),
               .stage_steps = stored[3].item<int64_t>(),
               .group_size = stored[4].item<int64_t>(),
               .best_kept_mass = stored[5].item<double>()};

  const bool same_groups =
      group_size() == options_.group_size || (options_.group_size_is_open && sparse());
  if (!same_groups) progress_.group_size = options_.group_size;
  if (!same_groups || !same_selector || stored[6].item<bool>() != options_.tail) {
    profiler_.Forget();
    progress_.best_kept_mass = 0;
  }
  // New predictors need their warm-up.
  if (!same_selector && predictor_) progress_ = {.group_size = options_.group_size};
  if (!sparse() && progress_.stage_steps >= options_.max_dense_steps) {
    progress_ = {.sparse = true, .group_size = group_size()};
  }
  UpdateBudgets();
}

}  // namespace dsv::sparsity
