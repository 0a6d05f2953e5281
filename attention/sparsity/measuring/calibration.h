// Measures how long the dense and sparse attention kernels take on a job's device. The times decide
// which heads are sparse enough to use the sparse kernel, and how work is divided among ranks.

#pragma once

#include <cstdint>
#include <filesystem>

#include "attention/layout/costs.h"
#include "attention/sparsity/options.h"

namespace dsv::sparsity {

using layout::Costs;

// Returns the timings cached in `folder` for this device and these options. If there are none,
// CachedCosts times the kernels for about a second, and caches the result unless repeated timings
// disagreed or the folder is not writable. Concurrent callers all get the first result cached.
Costs CachedCosts(const Options& options, const std::filesystem::path& folder);

// Compares the GPU kernels with their CPU references (see kernels::CheckKernels), unless a file in
// `folder` shows that the kernels already passed on this GPU model with these options. The
// comparison is skipped on a CPU, or for a dtype other than bf16.
void CheckKernelsOnce(const Options& options, const std::filesystem::path& folder);

// Returns dsv/calibration under $XDG_CACHE_HOME, or under ~/.cache.
std::filesystem::path CalibrationFolder();

}  // namespace dsv::sparsity
