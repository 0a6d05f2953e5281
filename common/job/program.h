// The rules for a job that runs the user's own training program instead of DSV's trainer.

#pragma once

#include <absl/status/status.h>

#include "dsv/v1/job_spec.pb.h"

namespace dsv {

inline bool IsProgram(const v1::JobSpec& spec) { return !spec.program().command().empty(); }

// Checks the `program` keys of any job, and refuses keys that a program would ignore. The spec
// must have its defaults filled in.
absl::Status CheckProgram(const v1::JobSpec& spec);

}  // namespace dsv
