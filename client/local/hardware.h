#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "common/system/subprocess.h"

namespace dsv::client {

// Returns a program's stdout, or an error that says how it ended. With `is_helper`, interrupts and
// exit codes are handled as in RunHelper.
absl::StatusOr<std::string> CaptureOutput(SpawnOptions command, bool is_helper = false);

// Whether the trainer beside this program was built with CUDA.
bool BuiltWithCuda();

// Returns the number of GPUs that a worker would find here, even if the trainer lacks CUDA.
absl::StatusOr<int> CountGpus();

}  // namespace dsv::client
