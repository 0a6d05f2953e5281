#pragma once

#include <absl/status/status.h>

#include "client/local/local_cluster.h"
#include "client/local/run_request.h"

namespace dsv::client {

// Runs `request` on a private cluster, whose state is in the run's `cluster` folder. It prepares
// the data if that is raw, submits the job or resumes the earlier one, and follows it. An interrupt
// writes a checkpoint and returns CANCELLED. Otherwise it returns what FollowJob does.
absl::Status RunLocally(const RunRequest& request, const LocalDevices& devices, bool json);

}  // namespace dsv::client
