// What dense and sparse attention cost on the actual device.

#pragma once

#include <cstdint>
#include <filesystem>

#include "attention/layout/costs.h"
#include "attention/sparsity/options.h"

namespace dsv::sparsity {

using layout::Costs;

// Times the kernels for a second or so, unless `folder` has their costs for this device and these
// options. Timings that could not be repeated are used but not stored. When several processes
// measure at once, all return what the first stored. A folder that cannot be written to costs only
// the time to measure again.
Costs CachedCosts(const Options& options, const std::filesystem::path& folder);

// On a GPU, runs kernels::CheckKernels unless `folder` says that its kind has passed.
void CheckKernelsOnce(const Options& options, const std::filesystem::path& folder);

// dsv/calibration in the user's cache folder.
std::filesystem::path CalibrationFolder();

}  // namespace dsv::sparsity
