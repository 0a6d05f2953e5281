#pragma once

#include <memory>

#include "coordinator/dashboard/source.h"
#include "coordinator/jobs/leader.h"

namespace dsv::coordinator {

// `leadership` must outlive it.
std::unique_ptr<dashboard::Source> NewDashboardSource(const Leadership& leadership);

}  // namespace dsv::coordinator
