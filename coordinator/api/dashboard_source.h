#pragma once

#include <memory>

#include "coordinator/dashboard/source.h"
#include "coordinator/jobs/control_loop.h"
#include "coordinator/store/store_reader.h"

namespace dsv::coordinator {

// Shows the dashboard what has been stored, and the workers. Both arguments must outlive it.
std::unique_ptr<dashboard::Source> NewDashboardSource(ControlLoop& loop, StoreReader& reader);

}  // namespace dsv::coordinator
