#pragma once

#include "coordinator/scheduling/admission.h"

namespace dsv::coordinator {

// Checks a job's `output` and `checkpoint.resume_from` against the storage, and records the results
// in `candidate`. It resolves `resume_from` to a specific checkpoint's folder.
absl::Status CheckStartAndOutput(Candidate& candidate);

}  // namespace dsv::coordinator
