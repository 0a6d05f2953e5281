// Links and removes a run's checkpoints. The coordinator never reads their tensors.

#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/run/run_layout.h"

namespace dsv::coordinator {

// Removes a checkpoint unless a job holds it or a reader has locked it. Returns true if it is gone.
bool RemoveUnlessInUse(const StoredCheckpoint& checkpoint);

// Points the link `name` in `run` at `checkpoint`. Anything else of that name is renamed, never
// deleted, and a line in `warnings` says so.
absl::Status LinkCheckpoint(const std::filesystem::path& run, const std::string& name,
                            const std::filesystem::path& checkpoint,
                            std::vector<std::string>& warnings);
// Removes that link, if it is one that LinkCheckpoint made.
void UnlinkCheckpoint(const std::filesystem::path& run, const std::string& name);

}  // namespace dsv::coordinator
