#pragma once

#include <memory>

#include "coordinator/cluster/leader.h"
#include "coordinator/dashboard/source.h"

namespace dsv::coordinator {

// `leadership` must outlive it.
std::unique_ptr<dashboard::Source> NewDashboardSource(const Leadership& leadership);

}  // namespace dsv::coordinator
