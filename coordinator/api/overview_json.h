#pragma once

#include <string>

#include "coordinator/cluster/leader.h"

namespace dsv::coordinator {

// The requested page of each list, counted from 0. A number past the end gives the last page.
struct OverviewPages {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t workers = 0;
};

// Returns the data for the dashboard's cluster page. The page fetches it every second, so long
// texts are truncated and the size does not grow with the cluster.
absl::StatusOr<std::string> OverviewJson(Leader& leader, const OverviewPages& pages);

}  // namespace dsv::coordinator
