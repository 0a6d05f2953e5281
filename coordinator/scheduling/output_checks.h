#pragma once

#include "coordinator/scheduling/admission.h"

namespace dsv::coordinator {

// Checks a candidate's `output` and `checkpoint.resume_from` against what is there, and notes what
// it finds in the candidate. `resume_from` then names a checkpoint's own folder.
absl::Status CheckStartAndOutput(Candidate& candidate);

}  // namespace dsv::coordinator
