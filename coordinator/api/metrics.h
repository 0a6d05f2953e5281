#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster/leader.h"

namespace dsv::coordinator {

// The coordinator's page for Prometheus; `leader` is null while it stands by. A job has series of
// its own only while it holds slots or is between restarts, and never one for each head.
absl::StatusOr<std::string> CollectMetrics(Leader* leader);

}  // namespace dsv::coordinator
