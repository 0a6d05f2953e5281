#include "attention/sparsity/controller.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "attention/sparsity/device.h"
#include "attention/sparsity/measuring/key_unions.h"
#include "kernels/selection.h"

namespace dsv::sparsity {
namespace {

// The sparse stage's steps are several times shorter, so it can afford to look less often.
struct Pace {
  int64_t learn_every;
  int64_t profile_every;
  double error_decay;  // What is left of the errors measured before, after a profile.
};
constexpr Pace kDensePace = {.learn_every = 1, .profile_every = 10, .error_decay = 0.4};
constexpr Pace kRampPace = {.learn_every = 1, .profile_every = 8, .error_decay = 0.7};
constexpr Pace kSparsePace = {.learn_every = 16, .profile_every = 64, .error_decay = 0.8};
// For a model that has outrun its budgets: one whose error passes the tolerance by this factor.
constexpr Pace kCatchUpPace = {.learn_every = 4, .profile_every = 8, .error_decay = 0.5};
constexpr double kOvershoot = 1.5;

const Pace& PaceAt(double ramp_progress, bool overshoots) {
  if (ramp_progress == 0) return kDensePace;
  if (ramp_progress < 1) return kRampPace;
  return overshoots ? kCatchUpPace : kSparsePace;
}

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
      predictor_(options.selector == Selector::kLowRank || options.grouping == Grouping::kContent
                     ? std::make_unique<Predictor>(options)
                     : nullptr),
      scorer_(options, predictor_.get()),
      profiler_(options),
      errors_(options),
      progress_{.sparse = options.max_dense_steps == 0, .group_size = options.group_size} {
  UpdateBudgets();
}

void Controller::BeginStep(int64_t step) {
  const Pace& pace = PaceAt(RampProgress(), Overshoots());
  const int64_t done = progress_.stage_steps;
  const bool may_end_stage =
      !sparse() && (done + 1 == options_.min_dense_steps || done + 1 >= options_.max_dense_steps);
  step_ = step;
  steps_before_ = step - 1;
  if (Finishing()) {
    profiling_ = learning_ = false;
    return;
  }
  profiling_ = done % pace.profile_every == 0 || may_end_stage || profiler_.tokens() == 0;
  // Heads no wider than the predictor are projected exactly from the start, where Adam would only
  // amplify rounding, which follows the rank count.
  const bool can_learn = predictor_ && options_.head_dim > Predictor::kRank;
  learning_ = can_learn && (done % pace.learn_every == 0 || profiling_);
}

void Controller::Observe(int64_t block, int64_t first_head, const Observation& clips) {
  if (!observing()) return;
  const int64_t tokens = clips.grid.tokens();
  const auto sample = QuerySample::Draw(options_.seed, step_, block, tokens, group_size());
  // A few heads at a time bound the score matrices, each a few hundred rows by all the keys.
  constexpr int64_t kMostKeyRows = 1 << 19;
  const int64_t at_once = std::max<int64_t>(1, kMostKeyRows / (clips.key.size(0) * tokens));
  for (int64_t start = 0; start < clips.key.size(1); start += at_once) {
    const int64_t count = std::min(at_once, clips.key.size(1) - start);
    const HeadSet heads = HeadSet::Consecutive(block, first_head + start, count);
    Observation part = clips;
    for (at::Tensor* rows : {&part.query, &part.key, &part.value}) {
      if (rows->defined()) *rows = rows->narrow(1, start, count);
    }
    Measurement measurement;
    if (learning_) {
      const at::Tensor sampled =
          part.query.index_select(2, Upload(sample.queries, options_.device));
      measurement.predictor_loss = predictor_->Learn(heads, sampled, part.key, profiling_);
    }
    if (profiling_) Profile(heads, part, sample, std::move(measurement));
  }
}

void Controller::Profile(const HeadSet& heads, const Observation& clips, const QuerySample& sample,
                         Measurement measurement) {
  const KeyGeometry geometry = Geometry(clips.grid.tokens());
  const at::Tensor features = scorer_.KeyFeatures(heads, clips.key);
  const Scoring scoring = scorer_.Score(heads, {clips.query}, features, clips.grid, group_size());
  const SampledAttention exact(sample, clips.query, clips.key, scoring.groups.query_order);
  const at::Tensor ranking = exact.Ranking(scoring, group_size());
  measurement.sparsity = exact.Sparsity();
  measurement.curve = exact.KeptMass(ranking, geometry);
  errors_.Add(heads, geometry.tokens, clips.noise_levels,
              exact.SquaredErrors(ranking, clips.value, scoring.groups.key_order, geometry,
                                  ErrorProfile::Densities()));

  if (!sparse() && options_.selector == Selector::kLowRank && options_.rule != BudgetRule::kError) {
    const Scoring full_rank = FullRankScoring(clips.query, clips.key, scoring);
    measurement.full_rank_curve = exact.KeptMass(exact.Ranking(full_rank, group_size()), geometry);
  }
  if (!sparse() && options_.may_halve_groups) {
    const KeyGeometry halved = {geometry.tokens, group_size() / 2, options_.tail};
    // Only the window's scores follow the size of the groups.
    const Scoring of_halves =
        options_.selector == Selector::kWindow
            ? scorer_.Score(heads, {clips.query}, features, clips.grid, halved.group_size)
            : scoring;
    measurement.halved_curve = exact.KeptMass(exact.Ranking(of_halves, halved.group_size), halved);
  }
  if (sparse() && options_.union_levels > 0) {
    measurement.key_unions = MeasureKeyUnions(heads, scoring, geometry.tokens);
  }
  profiler_.Add(heads, geometry.tokens, measurement);
}

at::Tensor Controller::MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring,
                                        int64_t tokens) const {
  std::vector<int64_t> key_counts = heads.Take(KeyCounts(heads.block, tokens));
  std::ranges::replace(key_counts, kDenseHead, tokens);
  return KeyUnionShares(SelectPattern(scoring, {}, key_counts, Geometry(tokens)).selection, tokens,
                        options_.union_levels);
}

std::vector<at::Tensor> Controller::StepSums() const {
  std::vector<at::Tensor> sums;
  if (learning_) sums.push_back(predictor_->gradient());
  if (profiling_) sums.insert(sums.end(), {profiler_.sums(), errors_.sums()});
  return sums;
}

StepOutcome Controller::EndStep() {
  const bool learnt = std::exchange(learning_, false);
  const bool profiled = std::exchange(profiling_, false);
  StepOutcome outcome;
  if (learnt) predictor_->Update(LearningRate(sparse(), progress_.stage_steps));
  if (profiled) {
    profiler_.Finish();
    errors_.Finish(PaceAt(RampProgress(), Overshoots()).error_decay);
    if (sparse()) CheckError();
  }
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
  const bool was_sparse = sparse();
  ++progress_.stage_steps;
  steps_before_ = step_;
  if (!progress_.sparse && !Finishing()) EndDenseStageIfDue(profiled, outcome);
  outcome.heads_changed = profiled || RampProgress() != ramp_before || sparse() != was_sparse;
  NoteFinish(was_sparse, outcome);
  if (outcome.heads_changed) UpdateBudgets();
  if (profiled && RampProgress() == 1 && options_.rule != BudgetRule::kError)
    WatchKeptMass(outcome);
  return outcome;
}

bool Controller::Overshoots() const {
  return options_.rule == BudgetRule::kError && progress_.error > kOvershoot * options_.tolerance;
}

bool Controller::PredictorIsReady() const {
  // A tolerance makes up for a weak predictor with more keys.
  if (options_.rule == BudgetRule::kError) return true;
  const double density = std::max(options_.density, Geometry(options_.max_tokens).LeastDensity());
  const std::vector<HeadBudget> even(budgets().size(), {.density = density, .dense = false});
  const double kept = MeanKeptMass(even, &HeadProfile::curve);
  const double full_rank = MeanKeptMass(even, &HeadProfile::full_rank_curve);
  return kept >= full_rank || kept - density >= kReadyShare * (full_rank - density);
}

void Controller::EndDenseStageIfDue(bool profiled, StepOutcome& outcome) {
  const int64_t steps = progress_.stage_steps;
  // Predictors that have seen nothing have learnt nothing.
  if (profiler_.tokens() == 0) return;
  const bool ready = profiled && (options_.selector != Selector::kLowRank || PredictorIsReady());
  if (steps < options_.max_dense_steps && (!ready || steps < options_.min_dense_steps)) return;

  if (options_.may_halve_groups) {
    const std::vector<HeadBudget> budgets = Allot(1, kAnyNoise);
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

bool Controller::Finishing() const {
  return options_.dense_finish && steps_before_ + 1 >= options_.dense_finish->first_step;
}

int64_t Controller::finish_steps_done() const {
  if (!options_.dense_finish || !progress_.sparse) return 0;
  return std::max<int64_t>(0, step_ + 1 - options_.dense_finish->first_step);
}

void Controller::NoteFinish(bool was_sparse, StepOutcome& outcome) const {
  if (!Finishing()) return;
  const int64_t last_step = options_.dense_finish->last_step;
  if (was_sparse) {
    outcome.notes.push_back(c10::str("attention runs dense for the last ", last_step - step_,
                                     " steps, so that the weights suit dense inference"));
  }
  if (step_ == last_step + 1) {
    outcome.warnings.push_back(
        c10::str("the run has gone past its ", last_step,
                 " steps, and attention stays dense; raise steps to train sparse for longer"));
  }
}

// 0 in the dense stage, and 1 once the next step is at the target.
double Controller::RampProgress() const {
  if (!progress_.sparse) return 0;
  if (progress_.stage_steps >= options_.ramp_steps) return 1;
  return std::ceil(kRampStairs * static_cast<double>(progress_.stage_steps + 1) /
                   static_cast<double>(options_.ramp_steps + 1)) /
         kRampStairs;
}

std::vector<HeadBudget> Controller::Allot(double ramp_progress, int band) const {
  const SparseRange range = {Geometry(options_.max_tokens).LeastDensity(), options_.dense_above};
  const std::vector<KeptCurve> errors = errors_.Curves(band);
  if (options_.rule == BudgetRule::kError) {
    if (errors.empty()) return std::vector<HeadBudget>(profiler_.heads().size());
    return KeepOnAverage(errors, 1 - std::pow(ramp_progress * options_.tolerance, 2), range);
  }
  std::vector<KeptCurve> masses;
  masses.reserve(profiler_.heads().size());
  for (const HeadProfile& head : profiler_.heads()) masses.push_back(head.curve);
  if (options_.rule == BudgetRule::kMass) {
    return KeepMass(masses, std::lerp(1.0, options_.mass, ramp_progress), range);
  }
  const double density = std::pow(options_.density, ramp_progress);
  // With nothing measured, no head has a better claim than another.
  if (profiler_.tokens() == 0) return KeepMass(masses, density, range);
  return SpendBudget(errors.empty() ? masses : errors, density, range);
}

void Controller::UpdateBudgets() {
  const std::vector<HeadProfile>& heads = profiler_.heads();
  for (int band = kAnyNoise; band >= 0; --band) {
    std::vector<HeadBudget>& budgets = budgets_[band];
    if (band != kAnyNoise && options_.rule != BudgetRule::kError) {
      budgets = budgets_[kAnyNoise];
      continue;
    }
    budgets =
        progress_.sparse ? Allot(RampProgress(), band) : std::vector<HeadBudget>(heads.size());
    for (size_t head = 0; head < heads.size(); ++head) {
      if (budgets[head].Kept(heads[head].curve) < options_.min_kept_mass) budgets[head] = {};
    }
  }
}

// The budgets were set before this sample was drawn, so they cannot flatter it.
void Controller::CheckError() {
  double lost = 0;
  int heads = 0;
  for (int band = 0; band < kNoiseBands; ++band) {
    const std::vector<KeptCurve> curves = errors_.LatestCurves(band);
    for (size_t head = 0; head < curves.size(); ++head, ++heads) {
      lost += 1 - budgets(band)[head].Kept(curves[head]);
    }
  }
  if (heads > 0) progress_.error = std::sqrt(lost / heads);
}

double Controller::MeanKeptMass(const std::vector<HeadBudget>& budgets,
                                KeptCurve HeadProfile::* curve) const {
  double total = 0;
  for (size_t head = 0; head < budgets.size(); ++head) {
    total += budgets[head].Kept(profiler_.heads()[head].*curve);
  }
  return total / static_cast<double>(budgets.size());
}

void Controller::WatchKeptMass(StepOutcome& outcome) {
  const double kept = MeanKeptMass(budgets(), &HeadProfile::curve);
  double& best = progress_.best_kept_mass;
  if (kept < kWarningShare * best) {
    outcome.warnings.push_back(c10::str(
        "the attention mass on the selected keys fell from ", Percent(best), " to ", Percent(kept),
        " by step ", step_, "; if the loss suffers, raise density, mass or min_kept_mass"));
    best = kept;
  }
  best = std::max(best, kept);
}

std::vector<int64_t> Controller::KeyCounts(int64_t block, int64_t tokens, int band) const {
  TORCH_CHECK_INDEX(block >= 0 && block < options_.blocks, "block is ", block, "; the model has ",
                    options_.blocks);
  const KeyGeometry geometry = Geometry(tokens);
  std::vector<int64_t> counts(options_.heads, kDenseHead);
  // In a small clip a group's own tokens may be too many already.
  if (Finishing() || geometry.LeastDensity() > options_.dense_above) return counts;
  for (int64_t head = 0; head < options_.heads; ++head) {
    const HeadBudget& budget = budgets(band)[block * options_.heads + head];
    if (!budget.dense) counts[head] = geometry.KeyCount(budget.density);
  }
  return counts;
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
  const std::vector<KeptCurve> errors = errors_.OwnCurves(band);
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
      // Each starts at a dense head's figure.
      mean.density -= share * (1 - heads[i].density);
      mean.kept_mass -= share * (1 - heads[i].kept_mass);
      mean.error += share * heads[i].error;
      mean.dense = false;
      mean.key_unions = heads[i].key_unions;
    }
  }
  return means;
}

NamedTensors Controller::LiveState() const {
  NamedTensors state = profiler_.State();
  state.merge(errors_.State());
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
  state["grouping"] = at::tensor({static_cast<double>(grouping())});
  state["error"] = at::tensor({progress_.error.value_or(-1)});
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
    const bool needed =
        same_selector && options_.selector == Selector::kLowRank && name != "errors";
    TORCH_CHECK(found != state.end() || !needed, "the sparsity state lacks ", name);
    TORCH_CHECK(found == state.end() || found->second.sizes() == tensor.sizes(),
                "the sparsity state's ", name, " is ", found->second.sizes(),
                ", but this model's is ", tensor.sizes());
  }

  errors_.Forget();
  for (const auto& [name, tensor] : live) {
    if (state.contains(name)) tensor.copy_(state.at(name));
  }
  profiler_.Refresh();
  if (predictor_) predictor_->Refresh();
  progress_ = {.sparse = stored[2].item<bool>(),
               .stage_steps = stored[3].item<int64_t>(),
               .group_size = stored[4].item<int64_t>(),
               .best_kept_mass = stored[5].item<double>()};

  const auto number = [&](const char* name, double absent) {
    return state.contains(name) ? state.at(name).item<double>() : absent;
  };
  if (number("error", -1) >= 0) progress_.error = number("error", -1);

  // Release 0.1.0 stored no grouping, and had only this one.
  const bool by_position = number("grouping", static_cast<double>(Grouping::kPosition)) !=
                           static_cast<double>(Grouping::kContent);
  const bool keeps_own = options_.grouping_is_open && progress_.sparse && same_selector;
  scorer_.set_grouping(by_position && keeps_own ? Grouping::kPosition : options_.grouping);
  const bool same_groups =
      group_size() == options_.group_size || (options_.group_size_is_open && progress_.sparse);
  if (!same_groups) progress_.group_size = options_.group_size;
  if (!same_groups || !same_selector || stored[6].item<bool>() != options_.tail ||
      by_position != (grouping() == Grouping::kPosition)) {
    profiler_.Forget();
    errors_.Forget();
    progress_.best_kept_mass = 0;
  }
  // New predictors need their warm-up.
  if (!same_selector && options_.selector == Selector::kLowRank)
    progress_ = {.group_size = options_.group_size};
  if (!progress_.sparse && progress_.stage_steps >= options_.max_dense_steps) {
    progress_ = {.sparse = true, .group_size = group_size()};
  }
  UpdateBudgets();
}

}  // namespace dsv::sparsity
