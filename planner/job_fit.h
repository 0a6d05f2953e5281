// Refuses a job that cannot fit in memory before it takes any device.

#pragma once

#include "absl/status/status.h"
#include "planner/workload.h"

namespace dsv::planner {

// FAILED_PRECONDITION if the memory model puts a rank above `memory_bytes`. The message lists the
// single changes that would each make the job fit. No limit applies if `memory_bytes` is 0.
absl::Status CheckJobFits(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
