// Options holds DSV's settings for one model, with every default filled in. docs/job-file.md
// describes the settings that a user can give, and docs/method.md the method.
//
// Queries form groups, and each group attends to the keys that score highest for it. A head's
// density is the fraction of the keys that it attends to, and its budget is the density that DSV
// assigns to the head. Training has a dense warm-up, in which the predictors (learnt projections
// that score keys) are trained, then a sparse stage, and then optionally a dense finish.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>

#include "attention/layout/defaults.h"

namespace dsv::sparsity {

// The target that the budgets are chosen to meet: Options::density for kBudget, Options::mass for
// kMass, Options::tolerance for kError, or Options::gradient_cosine for kGradient.
enum class BudgetRule { kBudget, kMass, kError, kGradient };
// Keys are scored by the predictors (kLowRank), by the full queries and keys (kFullRank), or by
// their distance from the queries in the video (kWindow).
enum class Selector { kLowRank, kFullRank, kWindow };
// A query group holds either similar queries (kContent) or neighbouring tokens (kPosition).
enum class Grouping { kContent, kPosition };
enum class PredictorLoss { kCrossEntropy, kCosine };

inline constexpr double kUsualGradientCosine = 0.97;

// The dense finish is the last steps of training, in which the weights adapt to dense attention.
struct DenseFinish {
  int64_t first_step = 0;
  int64_t last_step = 0;
  // Whether the backward pass stays sparse during the dense finish. The forward pass is dense, so
  // the weights still adapt to dense attention. The budgets then keep the cosine between the sparse
  // and dense gradients at Options::gradient_cosine.
  bool sparse_backward = false;

  bool operator==(const DenseFinish&) const = default;
};

struct Options {
  int64_t blocks = 1;
  int64_t heads = 1;
  int64_t head_dim = 128;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  // The type of the queries and keys.
  int64_t max_tokens = 1;             // The number of video tokens in the largest clip.
  uint64_t seed = 0;
  int64_t steps = 0;  // The planned number of training steps.

  BudgetRule rule = BudgetRule::kBudget;
  // The target for the mean density over all heads.
  double density = layout::kUsualDensity;
  // The fraction of each head's softmax weight that must lie on the selected keys.
  double mass = 0.9;
  // The relative error that is allowed in attention's output.
  double tolerance = 0.1;
  // The target for the cosine between the model's sparse and dense gradients.
  double gradient_cosine = kUsualGradientCosine;
  // The number of steps between measurements of the gradient cosine; 0 means never. If the value is
  // absent, DSV chooses the interval from the cost of a measurement.
  std::optional<int64_t> check_every_steps;
  // Whether the forward pass is dense, so that only the backward pass is sparse. An absent value
  // counts as false until Controller::RequireExactForward is called.
  std::optional<bool> exact_forward;
  // A head runs dense if its density would be above `dense_above`, or if its selected keys would
  // hold less than `min_kept_mass` of its attention weights.
  double dense_above = 1;
  double min_kept_mass = 0;

  Selector selector = Selector::kLowRank;
  PredictorLoss predictor_loss = PredictorLoss::kCrossEntropy;
  // Whether the keys that were not selected are approximated by their means, rather than dropped.
  bool tail = true;

  Grouping grouping = Grouping::kPosition;
  int64_t group_size = 256;
  // Whether the user left `grouping` or `group_size` unset. A job that resumes after the warm-up
  // takes an unset option's value from the checkpoint.
  bool grouping_is_default = false;
  bool group_size_is_default = false;
  // Whether DSV may halve the group size at the end of the warm-up. DSV halves it if the smaller
  // groups put at least 1.1 times as much softmax weight on the selected keys.
  bool may_halve_groups = false;

  // The minimum and maximum number of steps in the warm-up.
  int64_t min_dense_steps = 0;
  int64_t max_dense_steps = 0;
  // The number of steps after the warm-up over which each head's density falls to its budget.
  int64_t ramp_steps = 0;
  // The number of steps after the warm-up in which the predictors still learn from every step.
  int64_t settling_steps = 0;

  std::optional<DenseFinish> dense_finish;

  // The length of HeadProfile::key_unions, which predicts how many keys a rank must fetch from
  // other ranks. The length is 0 if clips are not split over ranks.
  int64_t union_levels = 0;

  // Returns whether the budgets are set from the measured error of attention's output. Such budgets
  // vary with a clip's size and noise level.
  bool FollowsError() const { return rule == BudgetRule::kError || rule == BudgetRule::kGradient; }
  bool operator==(const Options&) const = default;
};

// Throws c10::Error if a setting is invalid. The message names the setting and its allowed values.
void CheckOptions(const Options& options);

}  // namespace dsv::sparsity
