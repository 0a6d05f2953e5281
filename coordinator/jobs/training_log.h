#pragma once

#include <string>
#include <vector>

#include "coordinator/jobs/job_context.h"
#include "coordinator/jobs/job_storage.h"
#include "coordinator/jobs/layout_updater.h"

namespace dsv::coordinator {

// Passes the reports of one attempt's rank 0 to the job's record, its history, its folder and its
// layout updater. To adopt a checkpoint is to list it and to link it as the run's newest.
class TrainingLog {
 public:
  // For an attempt that is already training, it repeats the work in the folder that a coordinator
  // which died may have left undone.
  TrainingLog(JobRecord& record, JobContext& context, JobStorage& storage);

  // An event that cannot be true becomes a warning, and changes nothing else. An error means that
  // the attempt must not go on.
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
  v1::SparsitySnapshot profile_;  // It is saved in the run's folder with each checkpoint.
  std::string storage_trouble_;
  bool abandoned_ = false;
  int64_t refusals_ = 0;
};

// Replaces the job's checkpoints with those that its folder holds, and announces a newer one.
void ListCheckpoints(const std::vector<v1::Checkpoint>& found, JobRecord& record,
                     JobContext& context);

}  // namespace dsv::coordinator
