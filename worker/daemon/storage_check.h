// Checks that this machine can reach a job's storage. Each check runs on its own thread, which is
// abandoned if the storage hangs.

#pragma once

#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::daemon {

enum class StorageCheck {
  kRead,   // The attempt's folder is the one that the coordinator made, and the inputs are there.
  kWrite,  // Like kRead, and a file can be written in the folder.
  kEnter,  // Like kRead, and rank 0 marks the folder as used. ALREADY_EXISTS if it was marked.
};

// Returns CANCELLED as soon as `abandoned` is true.
absl::Status CheckStorage(const v1::RankAssignment& assignment, StorageCheck check,
                          absl::Duration patience, const std::function<bool()>& abandoned);

}  // namespace dsv::daemon
