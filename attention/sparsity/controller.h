// DSV's state for a whole model, from step to step: the stage, the predictors, each head's profile
// and each head's budget.
//
// Every rank keeps an equal copy. The ranks may divide the observing of heads and clips among them
// in any way: the state depends only on the options, the steps and the clips.

#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attention/sparsity/budgeting/allotment.h"
#include "attention/sparsity/budgeting/gradient_checks.h"
#include "attention/sparsity/budgeting/stages.h"
#include "attention/sparsity/measuring/error_profile.h"
#include "attention/sparsity/measuring/profiler.h"
#include "attention/sparsity/measuring/sampled_attention.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"
#include "attention/sparsity/selecting/scorer.h"

namespace dsv::sparsity {

struct StepOutcome {
  bool heads_changed = false;            // Whether the heads' profiles or budgets changed.
  std::optional<double> predictor_loss;  // It is set on steps that both profiled and learnt.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// One head's figures in a clip of the typical size. statistics.proto describes the fields.
struct HeadSummary {
  double sparsity = 0;
  double density = 1;
  double kept_mass = 1;
  bool dense = true;
  std::vector<double> key_unions;
  double error = 0;
};

// Whole clips for some consecutive heads.
struct Observation {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;  // Only steps that profile need it.
  TokenGrid grid;
  std::span<const double> noise_levels;  // One for each clip, or empty.
};

// Tensors are [batch, heads, tokens, head_dim], after RoPE and in token order. Only EndStep waits
// for the device, and only after a step that profiled.
class Controller {
 public:
  explicit Controller(const Options& options);
  Controller(const Controller&) = delete;
  Controller& operator=(const Controller&) = delete;

  void BeginStep(int64_t step);
  // Whether the step under way wants to see queries and keys. One that profiles wants values too.
  bool observing() const { return learning_ || profiling_; }
  bool profiling() const { return profiling_; }
  void Observe(int64_t block, int64_t first_head, const Observation& clips);
  // What the step has observed, on the device. Sum these over the ranks, in place, before EndStep.
  std::vector<at::Tensor> StepSums() const;
  StepOutcome EndStep();

  // The dispatch: for each head of a block, the number of keys that each of its query groups
  // selects in a clip of `tokens`, or kDenseHead.
  std::vector<int64_t> KeyCounts(int64_t block, int64_t tokens, int band = kAnyNoise) const;
  // Chooses the keys of sparse heads. `key_features` are the scorer's, for the whole grid, and
  // `key_counts` is the block's dispatch.
  kernels::SparsePattern Select(const HeadSet& heads, const Queries& queries,
                                const at::Tensor& key_features, const TokenGrid& grid,
                                const std::vector<int64_t>& key_counts) const;

  // Whether the step under way should compare a trial pass's gradient with the dense gradient.
  bool CheckIsDue() const;
  // The dispatch of a trial pass. It is sparse even during the warm-up.
  std::vector<int64_t> TrialKeyCounts(int64_t block, int64_t tokens, int band) const;
  // Takes the cosine that a trial pass over `clips` gave. The budgets follow it at EndStep.
  void AddCheck(const KindCounts& clips, double cosine);
  const GradientChecks& checks() const { return checks_; }

  // Whether sparse heads run an exact forward pass, and are sparse only in the backward pass.
  bool exact_forward() const { return options_.exact_forward.value_or(needs_exact_forward_); }
  // Makes that so for the rest of the run, unless the options say otherwise.
  void RequireExactForward() { needs_exact_forward_ = true; }

  const Options& options() const { return options_; }
  const Scorer& scorer() const { return scorer_; }
  Grouping grouping() const { return scorer_.grouping(); }
  int64_t step() const { return step_; }  // The last step that began.
  // The stage of the step under way, or between steps that of the next.
  bool sparse() const { return stages_.warmed_up && !stages_.Finishing(options_); }
  // Whether any kind of clip has a budget for a sparse head.
  bool HasSparseHeads() const;
  // The number of steps of the dense finish that have begun, if there was a sparse stage.
  int64_t finish_steps_done() const;
  // The relative error that the budgets in force left in attention's output at the last profile.
  std::optional<double> error() const { return error_; }
  int64_t group_size() const { return group_size_; }
  KeyGeometry Geometry(int64_t tokens) const { return {tokens, group_size(), options_.tail}; }
  ClipKind KindOf(int64_t tokens, int band) const {
    return {SizeClass(tokens, options_.max_tokens), band};
  }
  const Profiler& profiler() const { return profiler_; }
  // The next sparse step's budgets for clips of the typical size, block after block.
  const std::vector<HeadBudget>& budgets() const {
    return AllotmentOf(KindOf(TypicalTokens(), kAnyNoise)).heads;
  }

  // The size of the profiled clips, or that of the largest before any has been profiled.
  int64_t TypicalTokens() const;
  // Each head's mean over clips that fall in the bands of noise by these shares. With no shares,
  // the figures are for clips of unknown noise.
  std::vector<HeadSummary> Summary(std::span<const double> band_shares = {}) const;

  // Returns copies on the CPU.
  NamedTensors State() const;
  // The options may differ from those that the state was made with, except in the model's sizes.
  // If those differ, it throws c10::Error and changes nothing.
  void LoadState(const NamedTensors& state);

 private:
  struct Allotment {
    std::vector<HeadBudget> heads;
    double error = 0;  // What these budgets are expected to leave.
  };

  // controller_observing.cc
  void Profile(const HeadSet& heads, const Observation& clips, const QuerySample& sample,
               Measurement measurement);
  at::Tensor MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring, int64_t tokens) const;

  // controller_budgets.cc
  const Allotment& AllotmentOf(ClipKind kind) const;
  std::vector<int64_t> BudgetedKeyCounts(int64_t block, int64_t tokens, int band) const;
  std::vector<HeadSummary> SummaryOfBand(int band) const;
  void UpdateBudgets();
  void MeasureError();

  // controller_state.cc
  NamedTensors LiveState() const;

  Pace CurrentPace() const;
  bool MayEndWarmUp(bool profiled) const;
  void EndWarmUpIfDue(bool profiled, StepOutcome& outcome);
  void NoteFinish(bool was_sparse, StepOutcome& outcome) const;
  double MeanKeptMass(const std::vector<HeadBudget>& budgets, KeptCurve HeadProfile::* curve) const;
  void WatchKeptMass(StepOutcome& outcome);

  Options options_;
  std::unique_ptr<Predictor> predictor_;  // It is null unless scores or groups need it.
  Scorer scorer_;
  Profiler profiler_;
  ErrorProfile errors_;
  GradientChecks checks_;
  Stages stages_;
  int64_t group_size_;
  double best_kept_mass_ = 0;  // The best since the ramp ended, or since the last warning.
  std::optional<double> error_;
  bool overshoots_ = false;  // Whether the last profile found far more error than was expected.
  bool needs_exact_forward_ = false;
  // By ClipKind::index. Under a rule that does not follow the error, one serves every kind.
  std::vector<Allotment> allotments_;

  int64_t step_ = 0;
  bool learning_ = false;
  bool profiling_ = false;
  bool checked_ = false;
};

}  // namespace dsv::sparsity
