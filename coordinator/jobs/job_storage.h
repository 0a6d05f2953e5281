#pragma once

#include <string>
#include <vector>

#include "coordinator/jobs/job_context.h"

namespace dsv::coordinator {

// Issues the tasks that read and write a job's folder, but touches no file itself. It detects
// failing storage from the tasks' results, or from the lack of results.
class JobStorage {
 public:
  // Storage that completes no task for this long counts as failing.
  static constexpr absl::Duration kPatience = absl::Seconds(10);

  JobStorage(const JobRecord& record, JobContext& context) : record_(record), context_(context) {}

  // A survey reads the folder to find out whether the job can run, and from which checkpoint. With
  // a token, it also creates the newest attempt's folder.
  void Survey(const std::string& token);
  void Begin(int64_t step);
  void Add(const v1::StepMetrics& step);
  void Adopt(int64_t step);
  void Save(v1::SparsitySnapshot profile, int experts);
  // Claims the job's folder, and protects from removal the other runs' checkpoints that it needs.
  void TakeHolds();
  // Releases the checkpoints that the job started from, except any that holds its helper LoRA.
  void ReleaseStart();
  void Close();

  // True if `result` answers the newest survey.
  bool Record(const FolderResult& result);

  bool idle() const { return answered_ == asked_; }
  bool surveying() const { return answered_ < survey_; }
  // Says what is wrong with the storage, or returns "" if nothing is.
  std::string Trouble() const;

  Retention retention() const;

 private:
  void Hold(const std::vector<std::string>& paths, bool held);
  void Ask(decltype(FolderTask::work) work);
  AttemptFolderId attempt() const;

  const JobRecord& record_;
  JobContext& context_;
  // The sequence numbers of the newest task, the newest completed task, and the newest survey.
  int64_t asked_ = 0;
  int64_t answered_ = 0;
  int64_t survey_ = 0;
  absl::Time heard_at_;  // The time of the last result, or of the first request after idling.
  // The timeout grows with the slowest answer so far, or no job could start on slow storage.
  absl::Duration slowest_answer_;
  std::string error_;
};

}  // namespace dsv::coordinator
