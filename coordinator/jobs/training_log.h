#pragma once

#include "coordinator/jobs/balancer.h"
#include "coordinator/jobs/job_context.h"
#include "coordinator/run_folder/run_folder.h"

namespace dsv::coordinator {

// Takes in what rank 0 of one attempt reports: into the job's record and history, into the run's
// folder, and on to the balancer. This is where a checkpoint is adopted.
class TrainingLog {
 public:
  TrainingLog(JobRecord& record, JobContext& context);

  // An event that cannot be true becomes a warning, and changes nothing else.
  void Record(const v1::TrainerEvent& event);

  Balancer& balancer() { return balancer_; }
  const Balancer& balancer() const { return balancer_; }
  // When the last step was reported, or else when this log was made.
  absl::Time last_step_time() const { return last_step_time_; }

 private:
  void RecordStarted(const v1::TrainingStarted& started);
  void RecordStep(const v1::StepMetrics& step);
  void Adopt(const v1::Checkpoint& checkpoint);
  // The run's folder is a convenience, so failing to write it does not stop the job.
  void NoteWrite(const absl::Status& status);

  JobRecord& record_;
  JobContext& context_;
  RunFolder folder_;
  Balancer balancer_;
  absl::Time last_step_time_;
  bool write_failed_ = false;
};

}  // namespace dsv::coordinator
