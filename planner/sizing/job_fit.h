// Checks that a job fits in memory, so that an oversized job is refused before it is given GPUs.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {

// Returns FAILED_PRECONDITION if one rank's tensors and NCCL buffers would exceed `memory_bytes`,
// which is the device's memory (0 means unlimited). The message lists changes to the job, any one
// of which would make it fit.
absl::Status CheckJobFits(const JobSize& job, double memory_bytes);

// Returns FAILED_PRECONDITION if a machine that runs `ranks` ranks would need more than
// `host_bytes` of host memory for what `plan` offloads. A `host_bytes` of 0 means unlimited.
absl::Status CheckHostFits(const JobSize& job, double memory_bytes, const MemoryPlan& plan,
                           int ranks, double host_bytes);

// Returns a message for the user that says what `plan` offloads to host memory, or "" if nothing.
std::string DescribeMemorySavings(const JobSize& job, double memory_bytes, const MemoryPlan& plan);

}  // namespace dsv::planner
