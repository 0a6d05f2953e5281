// Validates the planner's inputs, which come from other processes and so cannot be trusted.

#pragma once

#include "absl/status/status.h"
#include "planner/live/planner.h"

namespace dsv::planner {

// Returns INVALID_ARGUMENT, naming the value, if a value in `request` is out of range.
absl::Status CheckRequest(const PlanRequest& request);

// Like CheckRequest, but for `shape` alone. `job_ranks` is the job's number of training processes.
absl::Status CheckShape(const v1::AttentionShape& shape, int job_ranks);

}  // namespace dsv::planner
