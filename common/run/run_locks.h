// How processes show each other that a run's folder, or one of its checkpoints, is in use. Each
// takes a shared lock on a file. The lock ends with its process and is not copied with the folder,
// so nothing is ever left to clean up. A file system without locks shows nothing as in use.

#pragma once

#include <filesystem>

#include "common/system/files.h"

namespace dsv {

// Keeps other jobs out of the run's folder until the descriptor is closed.
UniqueFd ClaimAttempt(const std::filesystem::path& attempt);
bool IsAttemptClaimed(const std::filesystem::path& attempt);

// Keeps a checkpoint from being removed until the descriptor is closed. It is invalid if the
// checkpoint has gone.
UniqueFd LockCheckpoint(const std::filesystem::path& checkpoint);
// Whether any file at the top of the checkpoint's folder is locked.
bool IsCheckpointLocked(const std::filesystem::path& checkpoint);

}  // namespace dsv
