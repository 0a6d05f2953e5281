// Checks, before a job is given GPUs, that each rank (training process) will fit in memory.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {

// Returns FAILED_PRECONDITION if one rank's tensors and NCCL buffers would exceed `memory_bytes`,
// which is the device's memory (0 means unlimited). The error lists changes to the job, any one of
// which would make the job fit.
absl::Status CheckJobFits(const JobSize& job, double memory_bytes);

// Returns FAILED_PRECONDITION if the tensors that `plan` offloads to host memory, summed over one
// machine's `ranks` ranks, would exceed `host_bytes` (0 means unlimited).
absl::Status CheckHostFits(const JobSize& job, double memory_bytes, const MemoryPlan& plan,
                           int ranks, double host_bytes);

// Returns a message for the user that says what `plan` offloads to host memory, or "" if nothing.
std::string DescribeMemorySavings(const JobSize& job, double memory_bytes, const MemoryPlan& plan);

}  // namespace dsv::planner
