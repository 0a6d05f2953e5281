#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/jobs/control_loop.h"
#include "coordinator/store/store_reader.h"

namespace dsv::coordinator {

// The coordinator's /metrics. Only jobs that hold slots have series of their own, a fixed few each,
// and no label holds a user's text.
absl::StatusOr<std::string> CollectMetrics(ControlLoop& loop, StoreReader& reader);

}  // namespace dsv::coordinator
