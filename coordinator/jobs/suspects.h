// Distinguishes a bad worker from a bad job. A job avoids a worker on which it has failed twice, or
// that cannot reach its storage. If the job then makes progress elsewhere, the worker was at fault.

#pragma once

#include "coordinator/jobs/job_context.h"

namespace dsv::coordinator {

// Records the worker on which `attempt` failed. Returns true if the job will now avoid that worker,
// in which case none of its faults there count against the job.
bool SuspectWorker(const AttemptRecord& attempt, JobRecord& record, const JobContext& context);

// Temporarily excludes the avoided workers from all jobs. Call it when the job reaches a new step.
void ExcludeAvoidedWorkers(JobRecord& record, JobContext& context);

}  // namespace dsv::coordinator
