// This part of the controller moves through a run's steps and stages: it decides when to train the
// predictors, when to profile, and when the dense warm-up ends. controller.h explains the terms.

#include "attention/sparsity/controller.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dsv::sparsity {
namespace {

// Choosing keys by their exact scores gives a higher kept mass than choosing keys at random. The
// warm-up may end once the predictors achieve this fraction of that increase in kept mass.
constexpr double kReadyShare = 0.9;
// Query groups of half the size are slower, so they are used only if they raise the kept mass by
// at least this factor.
constexpr double kHalvingGain = 1.1;
// The user is warned when the kept mass falls below this fraction of its highest value so far.
constexpr double kWarningShare = 0.85;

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
      tail_fit_(options),
      checks_(options_),
      stages_{.warmed_up = options.max_dense_steps == 0},
      group_size_(options.group_size) {
  UpdateBudgets();
}

Pace Controller::CurrentPace() const { return stages_.PaceOf(options_, overshoots_); }

void Controller::BeginStep(int64_t step) {
  step_ = step;
  stages_.steps_done = step - 1;
  if (stages_.EndsDense(options_)) {
    profiling_ = learning_ = false;
    return;
  }
  const int64_t done = stages_.stage_steps;
  const bool may_end_warm_up =
      !sparse() && (done + 1 == options_.min_dense_steps || done + 1 >= options_.max_dense_steps);
  profiling_ =
      done % CurrentPace().profile_every == 0 || may_end_warm_up || profiler_.tokens() == 0;
  // If head_dim is at most the predictor's rank, the initial projection already gives exact logits.
  // Training would then only amplify rounding errors, which differ with the number of ranks.
  const bool can_learn = predictor_ && options_.head_dim > Predictor::kRank;
  learning_ = can_learn && (done % CurrentPace().learn_every == 0 || profiling_);
}

StepOutcome Controller::EndStep() {
  const bool learnt = std::exchange(learning_, false);
  const bool profiled = std::exchange(profiling_, false);
  const bool checked = std::exchange(checked_, false);
  StepOutcome outcome;
  if (learnt) predictor_->Update(stages_.PredictorLearningRate());
  if (profiled) {
    profiler_.Finish();
    tail_fit_.Finish();
    errors_.Finish(CurrentPace().error_decay);
    if (sparse()) MeasureError();
  }
  if (learnt && profiled) {
    double total = 0;
    for (const HeadProfile& head : profiler_.heads()) total += head.predictor_loss;
    outcome.predictor_loss = total / static_cast<double>(profiler_.heads().size());
  }

  if (sparse() && stages_.stage_steps == 0 &&
      Geometry(options_.max_tokens).LeastDensity() > options_.dense_above) {
    outcome.warnings.push_back(c10::str(
        "every head stays dense: sparse attention does not pay on this device for clips of ",
        options_.max_tokens,
        " tokens. To force it, use --set sparsity.dense_above=1, or Sparsity(dense_above=1) in "
        "Python"));
  }

  const double ramp_before = stages_.RampProgress(options_);
  const bool was_sparse = sparse();
  const bool could_rise = checks_.MayRise(stages_);
  ++stages_.stage_steps;
  stages_.steps_done = step_;
  const bool was_overdue = checks_.Overdue();
  checks_.EndStep();
  const bool tolerance_changed =
      options_.rule == BudgetRule::kGradient &&
      (checked || checks_.Overdue() != was_overdue || checks_.MayRise(stages_) != could_rise);
  if (!stages_.warmed_up && !stages_.Finishing(options_)) EndWarmUpIfDue(profiled, outcome);
  outcome.heads_changed = profiled || tolerance_changed ||
                          stages_.RampProgress(options_) != ramp_before || sparse() != was_sparse;
  NoteFinish(was_sparse, outcome);
  if (outcome.heads_changed) UpdateBudgets();
  if (profiled && stages_.RampProgress(options_) == 1 && !options_.FollowsError()) {
    WatchKeptMass(outcome);
  }
  return outcome;
}

bool Controller::MayEndWarmUp(bool profiled) const {
  if (options_.rule == BudgetRule::kGradient) return checks_.Settled();
  if (!profiled) return false;
  // The rule `error` makes up for a weak predictor by giving heads more keys, and only the low-rank
  // selector scores keys with the predictor. Under that rule, or with another selector, the warm-up
  // therefore need not wait for the predictor.
  if (options_.rule == BudgetRule::kError || options_.selector != Selector::kLowRank) return true;
  const double density = std::max(options_.density, Geometry(options_.max_tokens).LeastDensity());
  const std::vector<HeadBudget> even(budgets().size(), {.density = density, .dense = false});
  const double kept = MeanKeptMass(even, &HeadProfile::curve);
  const double full_rank = MeanKeptMass(even, &HeadProfile::full_rank_curve);
  return kept >= full_rank || kept - density >= kReadyShare * (full_rank - density);
}

void Controller::EndWarmUpIfDue(bool profiled, StepOutcome& outcome) {
  const int64_t steps = stages_.stage_steps;
  // The warm-up cannot end before the first profile, since the predictors have seen no clip yet.
  if (profiler_.tokens() == 0) return;
  const bool ready = MayEndWarmUp(profiled);
  if (steps < options_.max_dense_steps && (!ready || steps < options_.min_dense_steps)) return;

  if (options_.may_halve_groups) {
    UpdateBudgets();
    const double kept = MeanKeptMass(budgets(), &HeadProfile::curve);
    const double halved = MeanKeptMass(budgets(), &HeadProfile::halved_curve);
    outcome.notes.push_back(c10::str("groups of ", group_size(), " keep ", Percent(kept),
                                     " of the attention mass, and groups of ", group_size() / 2,
                                     " keep ", Percent(halved)));
    if (halved >= kHalvingGain * kept) {
      group_size_ /= 2;
      profiler_.AdoptHalvedGroups();
    }
  }
  stages_.warmed_up = true;
  stages_.stage_steps = 0;
  outcome.notes.push_back(c10::str("attention goes sparse after ", steps, " dense steps",
                                   ready ? "" : ", the most allowed", ", with groups of ",
                                   group_size()));
}

int64_t Controller::finish_steps_done() const {
  if (!options_.dense_finish || !stages_.warmed_up) return 0;
  return std::max<int64_t>(0, step_ + 1 - options_.dense_finish->first_step);
}

void Controller::NoteFinish(bool was_sparse, StepOutcome& outcome) const {
  if (!stages_.Finishing(options_)) return;
  const int64_t last_step = options_.dense_finish->last_step;
  if (was_sparse && finish_steps_done() == 0) {
    outcome.notes.push_back(c10::str(sparse() ? "attention's forward pass" : "attention",
                                     " runs dense for the last ", last_step - step_,
                                     " steps, so that the weights suit dense inference"));
  }
  if (step_ == last_step + 1) {
    outcome.warnings.push_back(
        c10::str("the run has gone past its ", last_step,
                 " steps, and attention stays dense; raise steps to train sparse for longer"));
  }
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
  double& best = best_kept_mass_;
  if (kept < kWarningShare * best) {
    outcome.warnings.push_back(c10::str(
        "the attention mass on the selected keys fell from ", Percent(best), " to ", Percent(kept),
        " by step ", step_, "; if the loss suffers, raise density, mass or min_kept_mass"));
    best = kept;
  }
  best = std::max(best, kept);
}

}  // namespace dsv::sparsity
