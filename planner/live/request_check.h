// The planner's inputs come from other processes, so they are checked before any is used.

#pragma once

#include "absl/status/status.h"
#include "planner/live/planner.h"

namespace dsv::planner {

// Returns INVALID_ARGUMENT, with a message that names the bad value.
absl::Status CheckRequest(const PlanRequest& request);

// The part of that check which concerns the shape that the `job_ranks` ranks of an attempt
// reported.
absl::Status CheckShape(const v1::AttentionShape& shape, int job_ranks);

}  // namespace dsv::planner
