#pragma once

#include <absl/status/status.h>

#include "client/local/local_cluster.h"
#include "client/local/run_request.h"

namespace dsv::client {

// Meets `request` on a private cluster, which lives in the `cluster` folder of the run's own:
// prepares the data if it is raw, submits the job or takes up the earlier one, and follows it.
// An interrupt checkpoints it. Returns as FollowJob does, or CANCELLED.
absl::Status RunLocally(const RunRequest& request, const LocalDevices& devices, bool json);

}  // namespace dsv::client
