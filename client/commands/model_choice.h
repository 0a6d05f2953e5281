// Resolves a job's model before `dsv` submits the job.

#pragma once

#include <absl/status/status.h>

#include "dsv/v1/job_spec.pb.h"

namespace dsv::client {

// If `model.pretrained` names a Hugging Face model, replaces the name with the downloaded folder. A
// resumed run gets its original commit, which is downloaded again if it has left the cache.
absl::Status SettleModel(v1::JobSpec& spec);

// Whether the job specifies a model, through pretrained weights, a preset or explicit sizes.
bool NamesModel(const v1::JobSpec& spec);

}  // namespace dsv::client
