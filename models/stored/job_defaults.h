// Fills in the job defaults that depend on a pretrained model or an existing LoRA.

#pragma once

#include "absl/status/status.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv {

// Sets the keys that a job with `model.pretrained` leaves out. By default, the job trains a LoRA
// with the timestep shift of the model's authors. The LoRA has the rank of `lora.start_from`, or
// else 32. Call this before FillJobDefaults, whose defaults are for training from scratch.
absl::Status FillPretrainedDefaults(v1::JobSpec& job);

}  // namespace dsv
