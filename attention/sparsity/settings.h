// From what a user names to the options that run. The trainer and Python both come through here.

#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace dsv::sparsity {

struct Options;

// The job file's `sparsity` keys that are set, in its spelling: {"selector", "window"},
// {"tail", "false"}, {"density", "0.1"}.
using Settings = std::map<std::string, std::string>;

// `model` with the settings applied, and the absent ones chosen for a run of `steps`; but for
// `dense_above`, which takes a calibration. Throws c10::Error, naming the key and what is allowed.
Options ApplySettings(Options model, const Settings& settings, int64_t steps);

}  // namespace dsv::sparsity
