// What `dsv` settles about a job's model before it submits the job.

#pragma once

#include <absl/status/status.h>

#include "dsv/v1/job_spec.pb.h"

namespace dsv::client {

// Replaces a `model.pretrained` that names a model on the hub by its downloaded folder. A job that
// resumes a run gets that run's commit, which is downloaded again if it has left the cache.
absl::Status SettleModel(v1::JobSpec& spec);

// Whether the job says what to train, by weights, a preset or sizes.
bool NamesModel(const v1::JobSpec& spec);

}  // namespace dsv::client
