#pragma once

#include <string>

#include "coordinator/cluster/leader.h"

namespace dsv::coordinator {

// The page that is wanted of each list, counted from 0. A number past the end gives the last page.
struct OverviewPages {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t workers = 0;
};

// Returns what the dashboard's cluster page shows. That page fetches it every second, so long texts
// are cut and its size does not grow with the cluster.
absl::StatusOr<std::string> OverviewJson(Leader& leader, const OverviewPages& pages);

}  // namespace dsv::coordinator
