// What `dsv` settles about a job's model before it submits the job.

#pragma once

#include <absl/status/status.h>

#include <string>

#include "dsv/v1/job_spec.pb.h"

namespace dsv::client {

// Downloads a `model.pretrained` that is a hub's name, and puts its folder in its place. Gives a
// job that goes on from a LoRA file that file's rank, unless it has its own.
absl::Status SettleModel(v1::JobSpec& spec);

// Whether the job says what to train, by weights, a preset or sizes.
bool NamesModel(const v1::JobSpec& spec);

// For `dsv train --model`: fine-tunes `model`, a path or a hub's name, with a LoRA and its makers'
// timestep shift, unless the job says otherwise.
absl::Status FineTune(const std::string& model, v1::JobSpec& spec);

}  // namespace dsv::client
