#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "common/system/subprocess.h"

namespace dsv::client {

// What a probe prints on stdout, or an error that says how it ended.
absl::StatusOr<std::string> CaptureOutput(SpawnOptions probe);

// Whether the trainer beside this program was built with CUDA.
bool BuiltWithCuda();

// The GPUs that a worker on this machine would find, whatever the trainer was built with.
absl::StatusOr<int> CountGpus();

}  // namespace dsv::client
