#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster/leader.h"

namespace dsv::coordinator {

// Returns the coordinator's Prometheus metrics. `leader` is null on a standby. A job has its own
// series only while it holds slots or is restarting, and there are no per-head series.
absl::StatusOr<std::string> CollectMetrics(Leader* leader);

}  // namespace dsv::coordinator
