#include "attention/sparsity/options.h"

#include <c10/util/Exception.h>

namespace dsv::sparsity {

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
  check_count("check_every_steps", options.check_every_steps.value_or(0), 0);

  const auto check_share = [](const char* name, double value, bool zero_allowed) {
    TORCH_CHECK_VALUE((value > 0 || (zero_allowed && value == 0)) && value <= 1, name, " is ",
                      value, "; it must be ", zero_allowed ? "at least" : "above",
                      " 0 and at most 1");
  };
  check_share("density", options.density, false);
  check_share("mass", options.mass, false);
  check_share("tolerance", options.tolerance, false);
  check_share("gradient_cosine", options.gradient_cosine, false);
  check_share("dense_above", options.dense_above, true);
  check_share("min_kept_mass", options.min_kept_mass, true);

  TORCH_CHECK_VALUE(
      options.selector != Selector::kWindow || options.grouping == Grouping::kPosition,
      "grouping is content; it must be position while the selector is window");
  const int64_t size = options.group_size;
  TORCH_CHECK_VALUE(size == 32 || size == 64 || size == 128 || size == 256, "group_size is ", size,
                    "; allowed: 32, 64, 128, 256");
}

}  // namespace dsv::sparsity
