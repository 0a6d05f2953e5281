// The planner's inputs come from other processes, so they are checked before any is used.

#pragma once

#include "absl/status/status.h"
#include "planner/live/planner.h"

namespace dsv::planner {

// INVALID_ARGUMENT, naming the value at fault.
absl::Status CheckRequest(const PlanRequest& request);

}  // namespace dsv::planner
