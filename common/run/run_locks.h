// Shared file locks that mark a run's folder, or one of its checkpoints, as in use. A lock ends
// with its process and is not copied with the folder, so there is never anything to clean up. On a
// file system without locks, nothing appears to be in use.

#pragma once

#include <filesystem>

#include "common/system/files.h"

namespace dsv {

// Keeps other jobs out of the run's folder until the descriptor is closed.
UniqueFd ClaimAttempt(const std::filesystem::path& attempt);
bool IsAttemptClaimed(const std::filesystem::path& attempt);

// Keeps a checkpoint from being removed until the descriptor is closed. The descriptor is invalid
// if the checkpoint no longer exists.
UniqueFd LockCheckpoint(const std::filesystem::path& checkpoint);
// Whether any file at the top of the checkpoint's folder is locked.
bool IsCheckpointLocked(const std::filesystem::path& checkpoint);

}  // namespace dsv
