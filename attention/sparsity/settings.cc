#include "attention/sparsity/settings.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <charconv>
#include <utility>
#include <vector>

#include "attention/sparsity/options.h"

namespace dsv::sparsity {
namespace {

// Parses the user's settings. If `key` is set, Read stores its value in `field` and returns true.
// Otherwise Read leaves `field` unchanged and returns false.
class Reader {
 public:
  explicit Reader(Settings settings) : unread_(std::move(settings)) {}

  template <typename Number>
  bool Read(const std::string& key, Number& field) {
    const auto entry = unread_.extract(key);
    if (!entry) return false;
    const std::string& text = entry.mapped();
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field);
    TORCH_CHECK_VALUE(error == std::errc() && end == text.data() + text.size(), key, " is ", text,
                      "; it must be a ", std::is_integral_v<Number> ? "whole number" : "number");
    return true;
  }

  // Reads an enum or a bool. names[i] is the text that stands for the value i.
  template <typename Choice>
  bool Read(const std::string& key, Choice& field, const std::vector<std::string>& names) {
    const auto entry = unread_.extract(key);
    if (!entry) return false;
    const auto found = std::ranges::find(names, entry.mapped());
    TORCH_CHECK_VALUE(found != names.end(), key, " is '", entry.mapped(),
                      "'; allowed: ", c10::Join(", ", names));
    field = static_cast<Choice>(found - names.begin());
    return true;
  }

  void CheckAllRead() const {
    TORCH_CHECK_VALUE(unread_.empty(), unread_.begin()->first, " is not a setting of sparsity");
  }

 private:
  Settings unread_;
};

void ChooseGroupSize(Options& options) {
  // Large query groups are faster, and the kernels for Hopper GPUs need groups of at least 128.
  const int64_t smallest = options.device.is_cpu() ? 32 : 128;
  options.group_size = layout::LargestGroupSize(options.device.is_cpu());
  // A group of queries attends to one list of keys, which always includes the keys at the queries'
  // own positions. Shrink the groups until those compulsory keys fill at most half of the list.
  const double most_own_tokens = options.density * static_cast<double>(options.max_tokens) / 2;
  while (options.group_size > smallest && options.group_size > most_own_tokens) {
    options.group_size /= 2;
  }
  options.group_size_is_default = true;
  options.may_halve_groups = options.group_size > smallest;
}

void ReadRule(Reader& reader, Options& options) {
  options.rule = BudgetRule::kGradient;
  const bool names_cosine = reader.Read("gradient_cosine", options.gradient_cosine);
  if (reader.Read("tolerance", options.tolerance)) options.rule = BudgetRule::kError;
  if (reader.Read("density", options.density)) options.rule = BudgetRule::kBudget;
  const bool names_rule =
      reader.Read("rule", options.rule, {"budget", "mass", "error", "gradient"});
  TORCH_CHECK_VALUE(!names_cosine || names_rule || options.rule == BudgetRule::kGradient,
                    "gradient_cosine is named beside a tolerance or a density; name only one of "
                    "them, or choose between them with rule");
  reader.Read("mass", options.mass);
}

void ReadStages(Reader& reader, int64_t steps, Options& options) {
  // The dense warm-up must be long enough for the low-rank selector to learn to score keys. Other
  // selectors need only one step, to measure the heads' sparsity. `rule: gradient` has a shorter
  // warm-up, because that rule makes up for poor scores by giving the heads more keys.
  const bool is_checked = options.rule == BudgetRule::kGradient;
  const int64_t learning_steps = is_checked ? 12 : 20;
  options.min_dense_steps = options.selector == Selector::kLowRank ? learning_steps : 1;
  options.max_dense_steps = std::clamp<int64_t>(steps / 5, 1, 1000);
  options.settling_steps = std::min<int64_t>(steps / 10, 200);
  // After the warm-up, density falls gradually over `ramp_steps`. With `rule: gradient`, density
  // drops at once, because the warm-up has already compared the sparse and dense gradients.
  options.ramp_steps = is_checked ? 0 : options.settling_steps;
  if (reader.Read("min_dense_steps", options.min_dense_steps)) {
    options.max_dense_steps = std::max(options.max_dense_steps, options.min_dense_steps);
  }
  reader.Read("max_dense_steps", options.max_dense_steps);
  if (reader.Read("ramp_steps", options.ramp_steps)) options.settling_steps = options.ramp_steps;

  bool ends_sparse = false;
  reader.Read("inference", ends_sparse, {"dense", "sparse"});
  int64_t finish = ends_sparse ? 0 : steps / 10;
  const bool names_finish = reader.Read("dense_finish_steps", finish);
  TORCH_CHECK_VALUE(finish >= 0, "dense_finish_steps is ", finish, "; it must be at least 0");
  TORCH_CHECK_VALUE(finish == 0 || !ends_sparse, "dense_finish_steps is ", finish,
                    "; it must be 0 or absent while inference is sparse");
  if (finish == 0) return;
  options.dense_finish = {
      .first_step = steps - finish + 1,
      .last_step = steps,
      .sparse_backward = is_checked && !names_finish && options.exact_forward.value_or(true)};
}

}  // namespace

Options ApplySettings(Options model, const Settings& settings, int64_t steps) {
  TORCH_CHECK_VALUE(steps >= 0, "steps is ", steps, "; it must be at least 0");
  model.steps = steps;
  Reader reader(settings);
  ReadRule(reader, model);
  if (int64_t every = 0; reader.Read("check_every_steps", every)) model.check_every_steps = every;
  if (bool exact = false; reader.Read("exact_forward", exact, {"false", "true"})) {
    model.exact_forward = exact;
  }
  reader.Read("min_kept_mass", model.min_kept_mass);
  reader.Read("dense_above", model.dense_above);
  reader.Read("selector", model.selector, {"low_rank", "full_rank", "window"});
  reader.Read("predictor_loss", model.predictor_loss, {"cross_entropy", "cosine"});
  reader.Read("tail", model.tail, {"false", "true"});
  model.grouping = model.selector == Selector::kWindow ? Grouping::kPosition : Grouping::kContent;
  model.grouping_is_default = !reader.Read("grouping", model.grouping, {"content", "position"});
  if (!reader.Read("group_size", model.group_size)) ChooseGroupSize(model);
  ReadStages(reader, steps, model);
  reader.CheckAllRead();
  CheckOptions(model);
  return model;
}

}  // namespace dsv::sparsity
