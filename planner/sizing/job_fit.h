// Refuses a job that cannot fit in memory before it takes any device.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {

// FAILED_PRECONDITION if the memory model puts a rank above `memory_bytes`. The message lists the
// single changes that would each make the job fit. No limit applies if `memory_bytes` is 0.
absl::Status CheckJobFits(const JobSize& job, double memory_bytes);

// FAILED_PRECONDITION if `ranks` ranks, each following `plan`, would leave more on their host than
// its `host_bytes`. No limit applies if that is 0.
absl::Status CheckHostFits(const JobSize& job, double memory_bytes, const MemoryPlan& plan,
                           int ranks, double host_bytes);

// For people: what `plan` leaves on the host. Empty if nothing.
std::string DescribeMemorySavings(const JobSize& job, double memory_bytes, const MemoryPlan& plan);

}  // namespace dsv::planner
