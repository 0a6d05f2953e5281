// Plans the mesh (the parallel groups) for each attempt, or launch, of a job. The job's spec stays
// as it was submitted, so a job that restarts on other ranks can get another mesh.

#pragma once

#include "coordinator/store/records.pb.h"

namespace dsv::coordinator {

// Returns the `parallel` keys for an attempt on the ranks of `attempt`. If the job leaves its mesh
// open, they hold the fastest mesh that fits those ranks.
v1::ParallelSpec PlanAttempt(const JobRecord& record, const AttemptRecord& attempt);

}  // namespace dsv::coordinator
