#pragma once

#include <string>
#include <vector>

#include "coordinator/jobs/job_context.h"

namespace dsv::coordinator {

// Issues the tasks that a job needs done in its folder. It tells from their results, or from the
// lack of any, whether the storage is in trouble. It touches no file itself.
class JobStorage {
 public:
  // Storage that answers nothing for this long is in trouble.
  static constexpr absl::Duration kPatience = absl::Seconds(10);

  JobStorage(const JobRecord& record, JobContext& context) : record_(record), context_(context) {}

  // A survey reads the folder to find out whether the job can run, and from which checkpoint. With
  // a token, it also creates the newest attempt's folder.
  void Survey(const std::string& token);
  void Begin(int64_t step);
  void Add(const v1::StepMetrics& step);
  void Adopt(int64_t step);
  void Save(v1::SparsitySnapshot profile, int experts);
  // Claims the job's folder if it has one, and holds the other runs' checkpoints that it has yet to
  // read.
  void TakeHolds();
  // Lets go of the checkpoints that the job starts from. It needs a helper LoRA until it ends.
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
  // These are the tickets of the newest task, of the newest that is done, and of the newest survey.
  int64_t asked_ = 0;
  int64_t answered_ = 0;
  int64_t survey_ = 0;
  absl::Time heard_at_;  // The last result, or the first request after being idle.
  // Slow storage gets as much time as it has needed before, or no job could ever start on it.
  absl::Duration slowest_answer_;
  std::string error_;
};

}  // namespace dsv::coordinator
