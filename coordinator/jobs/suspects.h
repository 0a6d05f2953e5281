// Tells a bad worker from a bad job. A job stays off a worker on which it has failed twice, or that
// lacks its storage; if it then gets further elsewhere, the worker was at fault.

#pragma once

#include "coordinator/jobs/job_context.h"

namespace dsv::coordinator {

// Notes who `attempt`'s fault struck. True if the job will now avoid that worker, in which case
// none of its faults there count against the job.
bool SuspectWorker(const AttemptRecord& attempt, JobRecord& record, const JobContext& context);

// The job has got further than before: excludes the workers that it has been avoiding.
void ExcludeAvoidedWorkers(JobRecord& record, JobContext& context);

}  // namespace dsv::coordinator
