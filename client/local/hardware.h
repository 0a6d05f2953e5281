#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "common/system/subprocess.h"

namespace dsv::client {

// Returns what a program prints on stdout, or an error that says how it ended. One of DSV's own
// helpers runs as in RunHelper.
absl::StatusOr<std::string> CaptureOutput(SpawnOptions command, bool is_helper = false);

// Whether the trainer beside this program was built with CUDA.
bool BuiltWithCuda();

// The GPUs that a worker on this machine would find, whatever the trainer was built with.
absl::StatusOr<int> CountGpus();

}  // namespace dsv::client
