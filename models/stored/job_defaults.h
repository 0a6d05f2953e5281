// The defaults of a job that depend on the files that it starts from.

#pragma once

#include "absl/status/status.h"
#include "dsv/v1/job_spec.pb.h"

namespace dsv {

// Sets the keys that a job with `model.pretrained` leaves out: it trains a LoRA, of the rank of
// `lora.start_from` or else of rank 32, at the timestep shift of the model's makers. Call this
// before FillJobDefaults, whose values are those for training from scratch.
absl::Status FillPretrainedDefaults(v1::JobSpec& job);

}  // namespace dsv
