// This part of the controller saves and restores its state for checkpoints. docs/formats.md lists
// the state's versions.

#include <ATen/ATen.h>

#include "attention/sparsity/controller.h"

namespace dsv::sparsity {
namespace {

// Version 1 stored one set of attention errors for all clip sizes, and no gradient checks.
constexpr int kStateVersion = 2;

// Indices into the checkpoint's tensor "progress", which has kAll elements.
enum Progress {
  kVersion,
  kSelector,
  kWarmedUp,
  kStageSteps,
  kGroupSize,
  kBestKeptMass,
  kTail,
  kAll
};

template <typename Value>
double Stored(Value value) {
  return static_cast<double>(value);
}

}  // namespace

NamedTensors Controller::LiveState() const {
  NamedTensors state = profiler_.State();
  state.merge(errors_.State());
  state.merge(tail_fit_.State());
  state.merge(checks_.State());
  if (predictor_) state.merge(predictor_->State());
  return state;
}

NamedTensors Controller::State() const {
  NamedTensors state = LiveState();
  for (auto& [name, tensor] : state) {
    tensor = tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }
  state["progress"] = at::tensor({Stored(kStateVersion), Stored(options_.selector),
                                  Stored(stages_.warmed_up), Stored(stages_.stage_steps),
                                  Stored(group_size_), best_kept_mass_, Stored(options_.tail)});
  state["grouping"] = at::tensor({Stored(grouping())});
  state["error"] = at::tensor({error_.value_or(-1)});
  state["overshoots"] = at::tensor({Stored(overshoots_)});
  state["exact_forward"] = at::tensor({Stored(needs_exact_forward_)});
  return state;
}

void Controller::LoadState(const NamedTensors& state) {
  TORCH_CHECK(state.contains("progress") && state.contains("profile"),
              "the sparsity state lacks its progress or its profile");
  const at::Tensor progress = state.at("progress").to(at::kCPU, at::kDouble).flatten();
  const int version = progress.numel() == kAll ? progress[kVersion].item<int>() : 0;
  TORCH_CHECK(version >= 1 && version <= kStateVersion,
              "the sparsity state is not of version 1 to ", kStateVersion);
  const bool same_selector = progress[kSelector].item<int>() == static_cast<int>(options_.selector);
  for (const auto& [name, tensor] : LiveState()) {
    const auto found = state.find(name);
    const bool needed =
        same_selector && options_.selector == Selector::kLowRank && name.starts_with("predictor.");
    TORCH_CHECK(found != state.end() || !needed, "the sparsity state lacks ", name);
    TORCH_CHECK(found == state.end() || found->second.sizes() == tensor.sizes(),
                "the sparsity state's ", name, " is ", found->second.sizes(),
                ", but this model's is ", tensor.sizes());
  }

  errors_.Forget();
  tail_fit_.Forget();
  checks_.Forget();
  for (const auto& [name, tensor] : LiveState()) {
    if (state.contains(name)) tensor.copy_(state.at(name));
  }
  profiler_.Refresh();
  tail_fit_.Refresh();
  if (predictor_) predictor_->Refresh();
  if (version == 1) errors_.AssignToSize(SizeClass(TypicalTokens(), options_.max_tokens));
  stages_.warmed_up = progress[kWarmedUp].item<bool>();
  stages_.stage_steps = progress[kStageSteps].item<int64_t>();
  group_size_ = progress[kGroupSize].item<int64_t>();
  best_kept_mass_ = progress[kBestKeptMass].item<double>();

  const auto number = [&](const char* name, double absent) {
    return state.contains(name) ? state.at(name).item<double>() : absent;
  };
  error_.reset();
  if (number("error", -1) >= 0) error_ = number("error", -1);
  overshoots_ = number("overshoots", 0) != 0;
  needs_exact_forward_ = number("exact_forward", 0) != 0;

  // A state with no "grouping" entry comes from a run that grouped queries by position.
  const bool by_position =
      number("grouping", Stored(Grouping::kPosition)) != Stored(Grouping::kContent);
  const bool keeps_own = options_.grouping_is_default && stages_.warmed_up && same_selector;
  scorer_.set_grouping(by_position && keeps_own ? Grouping::kPosition : options_.grouping);
  const bool same_groups =
      group_size_ == options_.group_size || (options_.group_size_is_default && stages_.warmed_up);
  if (!same_groups) group_size_ = options_.group_size;
  if (!same_groups || !same_selector || progress[kTail].item<bool>() != options_.tail ||
      by_position != (grouping() == Grouping::kPosition)) {
    profiler_.Forget();
    errors_.Forget();
    tail_fit_.Forget();
    checks_.Forget();
    best_kept_mass_ = 0;
  }
  // The checkpoint used another selector, so the dense warm-up restarts to train the predictors.
  if (!same_selector && options_.selector == Selector::kLowRank) {
    stages_ = {.steps_done = stages_.steps_done};
    group_size_ = options_.group_size;
    error_.reset();
  }
  if (!stages_.warmed_up && stages_.stage_steps >= options_.max_dense_steps) {
    stages_ = {.warmed_up = true, .steps_done = stages_.steps_done};
  }
  UpdateBudgets();
}

}  // namespace dsv::sparsity
