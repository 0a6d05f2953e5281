// Whether this node sees a job's storage. A check runs on a thread of its own, which is left behind
// if the storage does not answer.

#pragma once

#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::daemon {

enum class StorageCheck {
  kRead,   // The attempt's folder is the one that the coordinator made, and the inputs are there.
  kWrite,  // A file can be written there too.
  kEnter,  // As kRead; and rank 0 marks the folder as used, with ALREADY_EXISTS if it has been.
};

// CANCELLED as soon as `abandoned` holds.
absl::Status CheckStorage(const v1::RankAssignment& assignment, StorageCheck check,
                          absl::Duration patience, const std::function<bool()>& abandoned);

}  // namespace dsv::daemon
