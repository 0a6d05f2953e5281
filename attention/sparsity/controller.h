// The controller holds everything that DSV learns about a model from step to step, and decides how
// many keys each head attends to. docs/method.md describes the method. The terms are:
//
// - A query group is a set of queries that share one selection of keys.
// - A head's predictor is a learnt low-rank projection that scores keys cheaply.
// - A head's density is the fraction of its visible keys that a query attends to. A head's budget
//   is the density that the controller assigns to the head.
// - A profile compares sparse with exact attention on a sample of queries. For each head and each
//   density, it gives the output's error and the kept mass, which is the fraction of the softmax
//   weight that lies on the selected keys.
// - A gradient check compares the model's gradient under sparse attention (the trial pass) with its
//   gradient under dense attention.
// - A clip's kind is its size class (its number of tokens, to within a factor of two) and its band,
//   which is a range of diffusion noise levels.
// - A segment is a range of tokens whose queries all see the same keys, such as a causal chunk of
//   frames or one of several packed clips (see attention/mask/mask.h). Without a mask, a clip is
//   one segment. A segment that sees n keys gets the same budgets as a clip of n tokens.
// - Training has three stages: a dense warm-up, the sparse stage and a dense finish.
//
// Every rank keeps an identical controller. The work of calling Observe on each head and clip may
// be divided among the ranks in any way. Apart from rounding, the state depends only on the
// options, the steps and the clips.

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
#include "attention/sparsity/measuring/tail_fit.h"
#include "attention/sparsity/options.h"
#include "attention/sparsity/selecting/predictor.h"
#include "attention/sparsity/selecting/scorer.h"

namespace dsv::sparsity {

struct StepOutcome {
  bool heads_changed = false;  // Whether this step changed any profile or budget.
  // The mean over all heads. It is set only if the step both profiled and trained the predictors.
  std::optional<double> predictor_loss;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// One head's statistics, for a clip whose number of tokens is Controller::TypicalTokens.
// statistics.proto describes the fields.
struct HeadSummary {
  double sparsity = 0;
  double density = 1;
  double kept_mass = 1;
  bool dense = true;
  std::vector<double> key_unions;
  double error = 0;
};

// The attention inputs of some consecutive heads, for all the video tokens of a batch of clips.
// With grouped-query attention, the keys and values have fewer heads than the queries.
struct Observation {
  at::Tensor query;
  at::Tensor key;
  // The values are needed only in steps that take a profile.
  at::Tensor value;
  mask::Mask video;
  // One noise level for each clip and each segment of `video`, as [batch, segments] in row-major
  // order. It is empty if the noise levels are unknown.
  std::span<const double> noise_levels;
};

// Tensors are [batch, heads, tokens, head_dim], after RoPE and in the order that TokenOrder gives.
// Only EndStep waits for the device, and only in a step that took a profile.
class Controller {
 public:
  explicit Controller(const Options& options);
  Controller(const Controller&) = delete;
  Controller& operator=(const Controller&) = delete;

  void BeginStep(int64_t step);
  // Returns whether the current step needs calls of Observe, to train the predictors or to profile.
  bool observing() const { return learning_ || profiling_; }
  bool profiling() const { return profiling_; }
  // Accumulates the predictors' gradient and the profile, whichever is due in this step.
  void Observe(int64_t block, int64_t first_head, const Observation& clips);
  // Returns the device tensors in which Observe has accumulated this step's results. The caller
  // must sum these tensors over the ranks, in place, before EndStep.
  std::vector<at::Tensor> StepSums() const;
  StepOutcome EndStep();

  // Returns, for each head of the block, the number of keys that each query group selects in a clip
  // of `tokens` tokens. A head that runs dense gets kDenseHead.
  std::vector<int64_t> KeyCounts(int64_t block, int64_t tokens, int band = kAnyNoise) const;
  // Returns the heads' key counts for each segment that has queries, one segment after another.
  // `noise_levels` has a level for every segment, or is empty. If `trial` is true, the counts are
  // for a gradient check's trial pass.
  //
  // A head is dense in all segments or in none. If a sparse head's budget for one segment is dense,
  // the head selects every visible key in that segment. No segment's counts depend on another
  // segment's noise level.
  std::vector<int64_t> SegmentKeyCounts(int64_t block, const mask::Mask& video,
                                        std::span<const double> noise_levels, bool trial) const;
  // Chooses the keys of sparse heads, and returns the selection in the form that the attention
  // kernel takes. `key_features` is Scorer::KeyFeatures of all the video's keys, and `key_counts`
  // is SegmentKeyCounts of the whole block. `noise_levels` is as in Observation.
  kernels::SparsePattern Select(const HeadSet& heads, const Queries& queries,
                                const at::Tensor& key_features, const mask::Mask& video,
                                const std::vector<int64_t>& key_counts,
                                std::span<const double> noise_levels = {}) const;
  const TailFit& tail_fit() const { return tail_fit_; }

  // Returns whether the caller should make a gradient check in the current step.
  bool CheckIsDue() const;
  // Returns the key counts for a check's trial pass. Unlike KeyCounts, this method follows the
  // budgets even during the dense warm-up. In a check that measures only the kernels' rounding
  // error, every head selects every key.
  std::vector<int64_t> TrialKeyCounts(int64_t block, int64_t tokens, int band) const;
  // Records the cosine between the trial pass's gradient and the dense one. `clips` counts the
  // pass's clips by kind. EndStep then updates the budgets.
  void AddCheck(const KindCounts& clips, double cosine);
  const GradientChecks& checks() const { return checks_; }

  // Whether sparse heads run a dense forward pass, and are sparse only in the backward pass.
  bool exact_forward() const {
    return stages_.Finishing(options_) || options_.exact_forward.value_or(needs_exact_forward_);
  }
  // Turns exact_forward on for the rest of training, unless Options::exact_forward is false.
  void RequireExactForward() { needs_exact_forward_ = true; }

  const Options& options() const { return options_; }
  const Scorer& scorer() const { return scorer_; }
  Grouping grouping() const { return scorer_.grouping(); }
  int64_t step() const { return step_; }  // The argument of the last BeginStep.
  // Returns whether the current step is in the sparse stage, or in a dense finish whose backward
  // passes are sparse. Between steps, the result is for the next step.
  bool sparse() const { return stages_.warmed_up && !stages_.EndsDense(options_); }
  // Returns whether the budgets make any head sparse for any kind of clip.
  bool HasSparseHeads() const;
  // Returns the number of steps of the dense finish that have begun, or 0 if the warm-up never
  // ended.
  int64_t finish_steps_done() const;
  // Returns the relative error of attention's output that the sparse stage's latest profile
  // measured. If that profile covered several size classes, this is the worst class's error.
  std::optional<double> error() const { return error_; }
  int64_t group_size() const { return group_size_; }
  KeyGeometry Geometry(int64_t tokens) const { return {tokens, group_size(), options_.tail}; }
  KeyGeometry Geometry(const mask::Mask& video, const mask::Segment& segment) const;
  ClipKind KindOf(int64_t tokens, int band) const {
    return {SizeClass(tokens, options_.max_tokens), band};
  }
  const Profiler& profiler() const { return profiler_; }
  // Returns every head's budget, in the order [blocks, heads], for a clip of TypicalTokens() tokens
  // whose noise level is unknown. The budgets apply from the next sparse step.
  const std::vector<HeadBudget>& budgets() const {
    return AllotmentOf(KindOf(TypicalTokens(), kAnyNoise)).heads;
  }

  // Returns the mean number of tokens in the profiled clips, weighted by each clip's number of
  // query-key pairs. Before the first profile, it returns Options::max_tokens.
  int64_t TypicalTokens() const;
  // Returns every head's statistics, averaged over the noise bands with `band_shares` as the
  // weights. If `band_shares` is empty, the statistics are for clips of unknown noise level.
  std::vector<HeadSummary> Summary(std::span<const double> band_shares = {}) const;

  // Returns the tensors that a checkpoint must hold, as copies on the CPU.
  NamedTensors State() const;
  // Restores a result of State, which may have been saved under other options. If the state is for
  // a model of different sizes, LoadState throws c10::Error and changes nothing.
  void LoadState(const NamedTensors& state);

 private:
  // The budgets of all heads for one kind of clip.
  struct Allotment {
    std::vector<HeadBudget> heads;
    double error = 0;  // The relative error that these budgets are expected to leave in the output.
  };

  void ObserveSegment(const HeadSet& heads, const Observation& clips, int64_t index, int64_t pairs);
  void Profile(const HeadSet& heads, const Observation& clips, int64_t pairs,
               const QuerySample& sample, Measurement measurement);
  at::Tensor MeasureKeyUnions(const HeadSet& heads, const Scoring& scoring, int64_t tokens) const;

  const Allotment& AllotmentOf(ClipKind kind) const;
  std::vector<int64_t> CountsFor(int64_t block, const KeyGeometry& geometry, int band,
                                 bool trial) const;
  std::vector<HeadSummary> SummaryOfBand(int band) const;
  void UpdateBudgets();
  void MeasureError();

  // Returns the state tensors of the predictor, the profiles and the checks, without copying them.
  NamedTensors LiveState() const;

  Pace CurrentPace() const;
  bool MayEndWarmUp(bool profiled) const;
  void EndWarmUpIfDue(bool profiled, StepOutcome& outcome);
  void NoteFinish(bool was_sparse, StepOutcome& outcome) const;
  double MeanKeptMass(const std::vector<HeadBudget>& budgets, KeptCurve HeadProfile::* curve) const;
  void WatchKeptMass(StepOutcome& outcome);

  Options options_;
  // This is null unless the predictors are needed to score keys or to group similar queries.
  std::unique_ptr<Predictor> predictor_;
  Scorer scorer_;
  Profiler profiler_;
  ErrorProfile errors_;
  TailFit tail_fit_;
  GradientChecks checks_;
  Stages stages_;
  int64_t group_size_;
  // The highest kept mass, averaged over the heads, since the densities fell to their budgets. Each
  // warning that the kept mass has fallen resets this field to the current kept mass.
  double best_kept_mass_ = 0;
  std::optional<double> error_;
  bool overshoots_ = false;  // Whether the last profile's error was over 1.5 times the expected.
  bool needs_exact_forward_ = false;
  // Indexed by ClipKind::index. If Options::FollowsError is false, all kinds share one entry.
  std::vector<Allotment> allotments_;

  int64_t step_ = 0;
  bool learning_ = false;
  bool profiling_ = false;
  bool checked_ = false;
};

}  // namespace dsv::sparsity
