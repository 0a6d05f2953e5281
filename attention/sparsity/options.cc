#include "attention/sparsity/options.h"

#include <algorithm>

namespace dsv::sparsity {

namespace {

void ChooseGroupSize(Options& options) {
  // Large groups are faster, and the Hopper kernels take no fewer than 128 queries.
  const int64_t smallest = options.device.is_cpu() ? 32 : 128;
  options.group_size = options.device.is_cpu() ? 128 : 256;
  // A group's own tokens should leave half of the budget to the selector.
  const double most_own_tokens = options.density * static_cast<double>(options.max_tokens) / 2;
  while (options.group_size > smallest && options.group_size > most_own_tokens) {
    options.group_size /= 2;
  }
  options.group_size_is_open = true;
  options.may_halve_groups = options.group_size > smallest;
}

}  // namespace

void ChooseTheRest(Options& options, const OpenSettings& settings) {
  TORCH_CHECK_VALUE(settings.steps >= 0, "steps is ", settings.steps, "; it must be at least 0");
  if (settings.group_size) {
    options.group_size = *settings.group_size;
  } else {
    ChooseGroupSize(options);
  }
  // One step is enough to profile a selector that has nothing to learn.
  options.min_dense_steps =
      settings.min_dense_steps.value_or(options.selector == Selector::kLowRank ? 20 : 1);
  options.max_dense_steps = settings.max_dense_steps.value_or(std::max(
      std::clamp<int64_t>(settings.steps / 5, 1, 1000), settings.min_dense_steps.value_or(0)));
  options.ramp_steps = settings.ramp_steps.value_or(std::min<int64_t>(settings.steps / 10, 200));
}

void CheckOptions(const Options& options) {
  const auto check_count = [](const char* name, int64_t value, int64_t least) {
    TORCH_CHECK_VALUE(value >= least, name, " is ", value, "; it must be at least ", least);
  };
  check_count("blocks", options.blocks, 1);
  check_count("heads", options.heads, 1);
  check_count("head_dim", options.head_dim, 1);
  check_count("max_tokens", options.max_tokens, 1);
  check_count("min_dense_steps", options.min_dense_steps, 0);
  check_count("max_dense_steps", options.max_dense_steps, 0);
  check_count("ramp_steps", options.ramp_steps, 0);

  const auto check_share = [](const char* name, double value, bool zero_allowed) {
    TORCH_CHECK_VALUE((value > 0 || (zero_allowed && value == 0)) && value <= 1, name, " is ",
                      value, "; it must be ", zero_allowed ? "at least" : "above",
                      " 0 and at most 1");
  };
  check_share("density", options.density, false);
  check_share("mass", options.mass, false);
  check_share("dense_above", options.dense_above, true);
  check_share("min_kept_mass", options.min_kept_mass, true);

  const int64_t size = options.group_size;
  TORCH_CHECK_VALUE(size == 32 || size == 64 || size == 128 || size == 256, "group_size is ", size,
                    "; allowed: 32, 64, 128, 256");
}

}  // namespace dsv::sparsity
