#pragma once

#include <string>
#include <vector>

#include "coordinator/jobs/job_context.h"
#include "coordinator/jobs/job_storage.h"
#include "coordinator/jobs/layout_updater.h"

namespace dsv::coordinator {

// Passes rank 0's reports to the job's record, history, folder and layout updater. It lasts for one
// launch of the job. To adopt a checkpoint is to list it and link it as the run's newest.
class TrainingLog {
 public:
  // If the job is already training, this finishes any folder work that a dead coordinator left.
  TrainingLog(JobRecord& record, JobContext& context, JobStorage& storage);

  // An invalid event only produces a warning. An error means that the ranks must be stopped.
  absl::Status Record(const v1::TrainerEvent& event);

  LayoutUpdater& layout_updater() { return layout_updater_; }
  const LayoutUpdater& layout_updater() const { return layout_updater_; }
  // Why the ranks are waiting for storage; empty if they are not.
  const std::string& storage_trouble() const { return storage_trouble_; }

 private:
  absl::Status RecordStarted(const v1::TrainingStarted& started);
  void RecordStep(const v1::StepMetrics& step);
  void Adopt(const v1::Checkpoint& checkpoint);

  JobRecord& record_;
  JobContext& context_;
  JobStorage& storage_;
  LayoutUpdater layout_updater_;
  v1::SparsitySnapshot profile_;  // Per-head statistics, saved with each checkpoint.
  std::string storage_trouble_;
  bool abandoned_ = false;
  int64_t refusals_ = 0;
};

// Replaces the job's checkpoint list with `found`, and emits an event if there is a newer one.
void ListCheckpoints(const std::vector<v1::Checkpoint>& found, JobRecord& record,
                     JobContext& context);

}  // namespace dsv::coordinator
