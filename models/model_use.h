// Checks that a job uses its pretrained model as that model is meant to be used.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/data/manifest.h"
#include "dsv/v1/job_spec.pb.h"
#include "models/shape.h"

namespace dsv {

// Returns warnings for the user. A mistake that would waste the run is INVALID_ARGUMENT, unless the
// run is `resumed`: what it has learned must stay usable, so it gets a warning instead. `job.model`
// is resolved.
absl::StatusOr<std::vector<std::string>> CheckModelUse(const v1::JobSpec& job,
                                                       const ModelShape& shape,
                                                       const Manifest& data, bool resumed);

}  // namespace dsv
