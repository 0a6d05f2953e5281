// Validates the planner's inputs, which come from other processes and so cannot be trusted.

#pragma once

#include "absl/status/status.h"
#include "planner/live/planner.h"

namespace dsv::planner {

// Returns INVALID_ARGUMENT if a value is out of range. The message names the value.
absl::Status CheckRequest(const PlanRequest& request);

// Checks only attention's sizes. `job_ranks` is the job's total number of training processes.
absl::Status CheckShape(const v1::AttentionShape& shape, int job_ranks);

}  // namespace dsv::planner
