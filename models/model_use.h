// Checks that a job suits its model, and that it uses pretrained weights as their authors intended.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/data/manifest.h"
#include "dsv/v1/job_spec.pb.h"
#include "models/shape.h"

namespace dsv {

// Checks the job keys whose allowed values depend on the model. Call ResolveModel first.
absl::Status CheckJobForModel(const v1::JobSpec& job, const ModelShape& shape);

// Returns warnings for the user. A mistake that would waste the training is INVALID_ARGUMENT. If
// the job is `resumed`, the mistake is only a warning, so that its checkpoints stay usable.
// `job.model` must come from ResolveModel.
absl::StatusOr<std::vector<std::string>> CheckModelUse(const v1::JobSpec& job,
                                                       const ModelShape& shape,
                                                       const Manifest& data, bool resumed);

}  // namespace dsv
