// Refuses a job that cannot fit in memory before it takes any device.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {

// Returns FAILED_PRECONDITION if a rank's tensors and NCCL's buffers would exceed `memory_bytes`.
// The message lists the changes that would each make the job fit. A `memory_bytes` of 0 is no
// limit.
absl::Status CheckJobFits(const JobSize& job, double memory_bytes);

// Returns FAILED_PRECONDITION if `ranks` ranks that follow `plan` would need more host memory than
// `host_bytes`. A `host_bytes` of 0 is no limit.
absl::Status CheckHostFits(const JobSize& job, double memory_bytes, const MemoryPlan& plan,
                           int ranks, double host_bytes);

// Tells the user what `plan` moves to host memory. It is empty if the plan moves nothing.
std::string DescribeMemorySavings(const JobSize& job, double memory_bytes, const MemoryPlan& plan);

}  // namespace dsv::planner
