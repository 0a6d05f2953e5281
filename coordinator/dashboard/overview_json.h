#pragma once

#include <string>

#include "coordinator/dashboard/source.h"

namespace dsv::dashboard {

// Only what the cluster's page shows, with long texts cut, since it is fetched every second.
std::string OverviewJson(const Overview& overview);

}  // namespace dsv::dashboard
