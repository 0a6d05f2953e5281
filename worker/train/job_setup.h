// The decisions made before the model is built. Every rank reaches the same result.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/data/job_data.h"
#include "dsv/v1/trainer.pb.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/engine/rank_model.h"

namespace dsv::trainer {

struct JobSetup {
  JobData data;
  RankModelOptions model;  // Its job has every `parallel` key filled in.
  Recipe recipe;
  std::optional<Checkpoint> checkpoint;    // The one to resume from.
  std::vector<v1::SettingChange> changes;  // How the job differs from that checkpoint's.
};

// Throws JobError if the job, its data and its checkpoint do not fit together.
JobSetup SetUpJob(const v1::RankAssignment& assignment, const Mesh& mesh,
                  const std::function<void(const std::string&)>& warn);

}  // namespace dsv::trainer
