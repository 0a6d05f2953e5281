#pragma once

#include <string>

#include "absl/status/status.h"
#include "coordinator/store/records.pb.h"
#include "planner/live/layout_protos.h"

// Values that are derived from a job's record alone. An attempt is one launch of the job.
namespace dsv::coordinator {

bool HasEnded(v1::JobState state);

// "queued", "running" and so on.
std::string StateName(v1::JobState state);

absl::Status NoSuchJob(const std::string& job_id);

// Returns the model as configured for the job's device, with every size filled in.
const v1::ModelSpec& ModelOf(const JobRecord& record);

// The fewest ranks that the job runs on.
int MinRanks(const v1::JobSpec& spec);

// Whether the job may run on fewer ranks than it asks for.
bool IsElastic(const v1::JobSpec& spec);

// The spec that the newest attempt runs. It has every size of the model, and the attempt's ranks
// and mesh.
v1::JobSpec AttemptSpec(const JobRecord& record);

// The only folder that the newest attempt writes to.
std::string AttemptFolder(const JobRecord& record);

// Returns the numbers of blocks, heads and ranks in the newest attempt's layouts and snapshots.
// They come from the ranks' report if there is one, and otherwise from the spec.
planner::LayoutShape LayoutShapeOf(const JobRecord& record);

// The layout that the newest attempt started on.
v1::Layout StartingLayout(const JobRecord& record);

}  // namespace dsv::coordinator
