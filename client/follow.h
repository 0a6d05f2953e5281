#pragma once

#include <absl/status/status.h>

#include "client/job_client.h"

namespace dsv::client {

// Prints a job's progress from its start until it ends, as text or as one JSON line per event.
// Returns OK if the job succeeded, and ABORTED if it failed or was cancelled.
absl::Status FollowJob(JobClient& client, const std::string& job_id, bool json);

}  // namespace dsv::client
