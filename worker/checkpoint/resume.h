// Finds the checkpoint that an attempt (one launch of a job) resumes from, and checks that it suits
// the job. Each function throws JobError if the attempt cannot continue.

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

// Returns the run's newest intact checkpoint, or else the one that `checkpoint.resume_from` names.
// It returns nothing for a new run. Every rank calls it.
std::optional<Checkpoint> FindCheckpoint(const v1::RankAssignment& assignment, const Mesh& mesh,
                                         const std::function<void(const std::string&)>& warn);

// Opens the job's data. A resumed run keeps the version of the data that it began with, even if
// the folders have been prepared again since. Every rank calls it.
JobData OpenData(const v1::RankAssignment& assignment, const std::optional<Checkpoint>& checkpoint,
                 const Mesh& mesh);

void CheckSameModel(const Checkpoint& checkpoint, const RankModelOptions& model);

// Throws if the data differs from the checkpoint's and the change may be an accident: the folders
// have the same paths as before, or this is the `same_run` and they seem to have been moved. Naming
// different folders is taken as deliberate, and is allowed.
void CheckSameData(const Checkpoint& checkpoint, const v1::JobSpec& job, const JobData& data,
                   bool same_run);

// Lists the settings in which `job` differs from the checkpoint's job. `job` is `submitted` with
// the trainer's own choices filled in, and a difference in those choices alone is not listed.
std::vector<v1::SettingChange> ChangesSince(const Checkpoint& checkpoint,
                                            const v1::JobSpec& submitted, const v1::JobSpec& job);

}  // namespace dsv::trainer
