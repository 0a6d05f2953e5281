// The settings of DSV for one model, with every choice made. docs/job-file.md describes those that
// a user can set.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>

#include "attention/layout/defaults.h"

namespace dsv::sparsity {

enum class BudgetRule { kBudget, kMass, kError, kGradient };
enum class Selector { kLowRank, kFullRank, kWindow };
enum class Grouping { kContent, kPosition };
enum class PredictorLoss { kCrossEntropy, kCosine };

inline constexpr double kUsualGradientCosine = 0.97;

// The run's last steps, in which the weights get used to dense attention again.
struct DenseFinish {
  int64_t first_step = 0;
  int64_t last_step = 0;

  bool operator==(const DenseFinish&) const = default;
};

struct Options {
  int64_t blocks = 1;
  int64_t heads = 1;
  int64_t head_dim = 128;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  // The type of the queries and keys.
  int64_t max_tokens = 1;             // The video tokens in the largest clip.
  uint64_t seed = 0;

  BudgetRule rule = BudgetRule::kBudget;
  double density = layout::kUsualDensity;
  double mass = 0.9;
  double tolerance = 0.1;
  double gradient_cosine = kUsualGradientCosine;
  std::optional<int64_t> check_every_steps;  // If absent, it follows from what a check costs.
  std::optional<bool> exact_forward;  // If absent, it is off until the caller finds it needed.
  double dense_above = 1;
  double min_kept_mass = 0;

  Selector selector = Selector::kLowRank;
  PredictorLoss predictor_loss = PredictorLoss::kCrossEntropy;
  bool tail = true;
  Grouping grouping = Grouping::kPosition;
  int64_t group_size = 256;
  // Whether the user left these two unnamed. A stored state that is already sparse then keeps its
  // own values.
  bool grouping_is_open = false;
  bool group_size_is_open = false;
  // Whether groups are halved when the dense stage ends, if that keeps clearly more mass.
  bool may_halve_groups = false;

  int64_t min_dense_steps = 0;
  int64_t max_dense_steps = 0;
  int64_t ramp_steps = 0;
  // For this many steps after the warm-up, the predictors go on learning from every step.
  int64_t settling_steps = 0;
  std::optional<DenseFinish> dense_finish;

  // How many entries of HeadProfile::key_unions to measure.
  int64_t union_levels = 0;

  // Whether budgets follow the error that was measured, and so differ between kinds of clip.
  bool FollowsError() const { return rule == BudgetRule::kError || rule == BudgetRule::kGradient; }
  bool operator==(const Options&) const = default;
};

// Throws c10::Error, naming the setting and what is allowed.
void CheckOptions(const Options& options);

}  // namespace dsv::sparsity
