// DSV's state for a whole model, from step to step: the stage, the predictors, each head's profile
// and each head's budget.
//
// Every rank keeps an equal copy. Between them the ranks observe each head of each clip once, in
// any division; what follows depends only on the options, the steps and the clips.

#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attention/sparsity/budgeting/budget.h"
#include "attention/sparsity/measuring/error_profile.h"
#include "attention/sparsity/measuring/profiler.h"
#include "attention/sparsity/measuring/sampled_attention.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"
#include "attention/sparsity/selecting/scorer.h"

namespace dsv::sparsity {

struct StepOutcome {
  bool heads_changed = false;            // Their profiles or their budgets.
  std::optional<double> predictor_loss;  // On steps that profiled and learnt.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// One head in a clip of the typical size. statistics.proto describes the fields.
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
  at::Tensor value;  // Needed only on steps that profile.
  TokenGrid grid;
  std::span<const double> noise_levels;  // By clip, or empty.
};

// Tensors are [batch, heads, tokens, head_dim], after RoPE and in token order. Only EndStep waits
// for the device, and only after a step that profiled.
class Controller {
 public:
  explicit Controller(const Options& options);

  void BeginStep(int64_t step);
  // Whether the step under way wants to see queries and keys, and values too.
  bool observing() const { return learning_ || profiling_; }
  bool profiling() const { return profiling_; }
  void Observe(int64_t block, int64_t first_head, const Observation& clips);
  // What the step has observed, on the device. Sum these over the ranks, in place, before EndStep.
  std::vector<at::Tensor> StepSums() const;
  StepOutcome EndStep();

  // The dispatch: for each head of a block, its groups' key count in a clip, or kDenseHead.
  std::vector<int64_t> KeyCounts(int64_t block, int64_t tokens, int band = kAnyNoise) const;
  // For sparse heads. `key_features` is the scorer's, for the whole grid, and `key_counts` the
  // block's dispatch.
  kernels::SparsePattern Select(const HeadSet& heads, const Queries& queries,
                                const at::Tensor& key_features, const TokenGrid& grid,
                                const std::vector<int64_t>& key_counts) const;

  const Options& options() const { return options_; }
  const Scorer& scorer() const { return scorer_; }
  Grouping grouping() const { return scorer_.grouping(); }
  int64_t step() const { return step_; }  // The last that began.
  // The stage of the step under way, or between steps of the next.
  bool sparse() const { return progress_.sparse && !Finishing(); }
  // How many steps of the dense finish have begun, after a sparse stage.
  int64_t finish_steps_done() const;
  // The relative error of attention's output, when the budgets in force were last checked against
  // exact attention. Absent until they are.
  std::optional<double> error() const { return progress_.error; }
  int64_t group_size() const { return progress_.group_size; }
  KeyGeometry Geometry(int64_t tokens) const { return {tokens, group_size(), options_.tail}; }
  const Profiler& profiler() const { return profiler_; }
  // Block after block, for the next step.
  const std::vector<HeadBudget>& budgets(int band = kAnyNoise) const { return budgets_.at(band); }

  // The size of the profiled clips, or the largest before any is.
  int64_t TypicalTokens() const;
  // The mean over clips that fall in the bands of noise by these shares. Without any, for clips of
  // unknown noise.
  std::vector<HeadSummary> Summary(std::span<const double> band_shares = {}) const;

  // CPU copies.
  NamedTensors State() const;
  // The options may differ from those that the state was made with, but for the model's sizes. If
  // those differ it throws c10::Error and changes nothing.
  void LoadState(const NamedTensors& state);

 private:
  struct Progress {
    bool sparse = false;
    int64_t stage_steps = 0;  // Finished in this stage.
    int64_t group_size = 0;
    double best_kept_mass = 0;  // Since the ramp ended, or since the last warning.
    std::optional<double> error;
  };

  NamedTensors LiveState() const;
  std::vector<HeadSummary> SummaryOfBand(int band) const;
  void Profile(const HeadSet& heads, const Observation& clips, const QuerySample& sample,
               Measurement measurement);
  at::Tensor MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring, int64_t tokens) const;

  bool Overshoots() const;
  bool PredictorIsReady() const;
  void EndDenseStageIfDue(bool profiled, StepOutcome& outcome);
  bool Finishing() const;
  void NoteFinish(bool was_sparse, StepOutcome& outcome) const;
  double RampProgress() const;
  std::vector<HeadBudget> Allot(double ramp_progress, int band) const;
  void CheckError();
  void UpdateBudgets();
  double MeanKeptMass(const std::vector<HeadBudget>& budgets, KeptCurve HeadProfile::* curve) const;
  void WatchKeptMass(StepOutcome& outcome);

  Options options_;
  std::unique_ptr<Predictor> predictor_;  // Null unless scores or groups need it.
  Scorer scorer_;
  Profiler profiler_;
  ErrorProfile errors_;
  Progress progress_;
  std::array<std::vector<HeadBudget>, kAnyNoise + 1> budgets_;  // By band.

  int64_t step_ = 0;
  int64_t steps_before_ = 0;  // The step under way, or the next.
  bool learning_ = false;
  bool profiling_ = false;
};

}  // namespace dsv::sparsity
