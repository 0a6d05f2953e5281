// This file turns a user's sparsity settings into complete Options. The trainer and the Python
// library both use it, so that their defaults agree.

#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace dsv::sparsity {

struct Options;

// The `sparsity` keys that the user has set, with keys and values spelt as in the job file, such as
// {"selector", "window"}, {"tail", "false"} or {"density", "0.1"}.
using Settings = std::map<std::string, std::string>;

// Returns a copy of `model` (Options with the model's sizes filled in) with `settings` applied.
// Unset options get defaults that suit `steps` training steps, except Options::dense_above, which
// the caller must find by timing the kernels. A bad setting throws c10::Error, which names the key
// and its allowed values.
Options ApplySettings(Options model, const Settings& settings, int64_t steps);

}  // namespace dsv::sparsity
