// Decides which checkpoint a user means when they ask for a run's weights.

#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace dsv {

struct CheckpointChoice {
  std::filesystem::path path;
  std::string notice;  // Set if the run's newest checkpoint was passed over.
};

// Like ResolveCheckpoint, except for the folder of a run that had diverged by its newest
// checkpoint. That folder means the run's best checkpoint, or else its newest sound one. Returns
// FAILED_PRECONDITION if the run has neither.
absl::StatusOr<CheckpointChoice> ResolveSoundCheckpoint(const std::filesystem::path& path);

}  // namespace dsv
