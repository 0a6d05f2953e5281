// DSV's state for a whole model, from step to step: the stage, the predictors, each head's profile
// and each head's budget.
//
// Every rank keeps an equal copy. Between them the ranks observe each head of each clip once, in
// any division; what follows depends only on the options, the steps and the clips.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attention/sparsity/budget.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/predictor.h"
#include "attention/sparsity/profiler.h"
#include "attention/sparsity/scorer.h"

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
};

// Tensors are [batch, heads, tokens, head_dim], after RoPE and in token order. Only EndStep waits
// for the device, and only after a step that profiled.
class Controller {
 public:
  explicit Controller(const Options& options);

  void BeginStep(int64_t step);
  // Whether the step under way wants to see queries and keys.
  bool observing() const { return learning_ || profiling_; }
  // Takes whole clips for the heads from `first_head`.
  void Observe(int64_t block, int64_t first_head, const at::Tensor& query, const at::Tensor& key,
               const TokenGrid& grid);
  // What the step has observed, on the device. Sum these over the ranks, in place, before EndStep.
  std::vector<at::Tensor> StepSums() const;
  StepOutcome EndStep();

  // The dispatch: for each head of a block, its groups' key count in a clip, or kDenseHead.
  std::vector<int64_t> KeyCounts(int64_t block, int64_t tokens) const;
  // The selection for sparse heads. `key_features` is the scorer's, for the whole clip.
  at::Tensor Select(const HeadSet& heads, const QuerySpan& queries, const at::Tensor& key_features,
                    const TokenGrid& grid) const;

  const Options& options() const { return options_; }
  const Scorer& scorer() const { return scorer_; }
  int64_t step() const { return step_; }  // The last that began.
  bool sparse() const { return progress_.sparse; }
  int64_t group_size() const { return progress_.group_size; }
  KeyGeometry Geometry(int64_t tokens) const { return {tokens, group_size(), options_.tail}; }
  const Profiler& profiler() const { return profiler_; }
  // Block after block, for the next step.
  const std::vector<HeadBudget>& budgets() const { return budgets_; }

  // The size of the profiled clips, or the largest before any is.
  int64_t TypicalTokens() const;
  std::vector<HeadSummary> Summary() const;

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
  };

  NamedTensors LiveState() const;
  void ObserveHeads(const HeadSet& heads, const at::Tensor& query, const at::Tensor& key,
                    const TokenGrid& grid);
  at::Tensor MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring, int64_t tokens) const;

  bool PredictorIsReady() const;
  void EndDenseStageIfDue(bool profiled, StepOutcome& outcome);
  double RampProgress() const;
  std::vector<HeadBudget> Allot(double ramp_progress) const;
  void UpdateBudgets();
  double MeanKeptMass(const std::vector<HeadBudget>& budgets, MassCurve HeadProfile::* curve) const;
  void WatchKeptMass(StepOutcome& outcome);

  Options options_;
  std::unique_ptr<Predictor> predictor_;  // Null unless the selector is low-rank.
  Scorer scorer_;
  Profiler profiler_;
  Progress progress_;
  std::vector<HeadBudget> budgets_;

  int64_t step_ = 0;
  bool learning_ = false;
  bool profiling_ = false;
};

}  // namespace dsv::sparsity
