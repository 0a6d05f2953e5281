#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/job_context.h"
#include "coordinator/jobs/job_storage.h"
#include "coordinator/jobs/training_log.h"
#include "coordinator/scheduling/scheduler.h"

namespace dsv::coordinator {

// A job that has not ended. Every change of a job's state happens here:
//
// queued -> starting -> running -> stopping -> queued, paused, succeeded, failed or cancelled
//
// A job that is resumed after failing is queued again. A queued job whose storage is failing
// reports that, and asks for no slots until its folder can be read.
//
// Most calls only record a fact or a request. Advance then changes the state and gives orders.
class Job {
 public:
  static constexpr absl::Duration kFirstBackoff = absl::Milliseconds(500);
  static constexpr absl::Duration kLongestBackoff = absl::Minutes(1);
  static constexpr absl::Duration kLongestStorageBackoff = absl::Seconds(30);
  static constexpr absl::Duration kSurveyInterval = absl::Seconds(2);
  // An elastic job trains at least this long, and ten times as long as it took to start, before it
  // restarts on more ranks.
  static constexpr absl::Duration kGrowthPause = absl::Seconds(30);

  // A record with no state is a new job. Any other continues from its stored state.
  Job(JobRecord record, JobContext& context);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const JobRecord& record() const { return record_; }
  const std::string& id() const { return record_.job().job_id(); }
  v1::JobState state() const { return record_.job().state(); }
  const v1::JobSpec& spec() const { return record_.job().spec(); }
  // Returns null unless the job holds slots.
  const TrainingLog* training() const { return training_.get(); }
  // The wall time of the job's last step, or of its last start that was not a retry after a fault.
  absl::Time progress_time() const { return progress_time_; }
  bool wants_slots() const;
  // Returns true if Advance will have nothing to do until another call changes the job.
  bool at_rest() const;

  // These methods handle users' requests. The job's history records `user`.
  void Cancel(bool checkpoint, const std::string& user);
  absl::Status Pause(const std::string& user);
  absl::Status Resume(int64_t queue_position, const std::string& user);

  // The scheduler calls these. MakeDemand leaves `nodes` empty.
  Demand MakeDemand() const;
  void ChooseDevice(v1::DeviceKind device);
  bool SetWait(const Wait& wait);  // Returns false if nothing has changed.
  void Launch(AttemptRecord attempt);
  // Checkpoints the job and frees its slots, unless it is already stopping.
  void Requeue(const std::string& reason);

  // These methods handle workers' reports. Expects returns whether `id` is a live rank of the
  // current attempt.
  bool Expects(const v1::RankId& id, const std::string& worker_id) const;
  void Record(const v1::RankReport& report);  // The rank must be expected.
  void AttachRank(int rank, bool held);
  void DetachRank(int rank) { attempt_->Detach(rank); }
  void LoseRank(int rank, const std::string& reason);
  void SetHealth(int rank, bool overdue, const v1::StalledRank* stall) {
    attempt_->SetHealth(rank, overdue, stall);
  }
  // Avoids reusing an attempt number that a worker reports but a restored database does not know.
  void SkipAttempt(int attempt) {
    constexpr int kMost = 1'000'000;  // Far from overflowing.
    skipped_attempt_ = std::clamp(attempt, skipped_attempt_, kMost);
  }

  void RecordFolderResult(const FolderResult& result);

  void RecordDecision(int attempt, absl::StatusOr<planner::Decision> decision);

  struct Change {
    bool demand = false;                                      // The scheduler should run again.
    google::protobuf::RepeatedPtrField<RankRecord> released;  // The slots that it gave up.
  };
  Change Advance();

  // Writes the record to the store if it has changed.
  void Save();

 private:
  static constexpr char kWaitingForStorage[] = "waiting for storage: ";

  void SetState(v1::JobState state, const std::string& reason);
  void Stop(StopRequest stop_request, const std::string& reason);
  void Order(const Attempt::Order& order);
  bool awaits_storage() const { return state() == v1::JOB_STATE_QUEUED && !wants_slots(); }
  void AdvanceAttempt(Change& change);
  // `slow_step` means that the attempt was declared hung before its time limit, perhaps wrongly.
  void Conclude(const AttemptRecord& attempt, bool slow_step);
  void Restart(const AttemptRecord& attempt, bool slow_step);

  // job_folder.cc
  // Ends a job that has taken its last step.
  void Complete();
  void RecordDivergence(const std::string& divergence);
  void RecordSurvey(const FolderResult& result);
  void AwaitStorage(const std::string& trouble, absl::Duration pause);
  // Returns what is wrong with the present attempt's storage, if anything is.
  std::string WatchStorage();
  void SetStorageTrouble(const std::string& trouble);

  JobRecord record_;
  JobContext& context_;
  JobStorage storage_;
  std::unique_ptr<Attempt> attempt_;
  std::unique_ptr<TrainingLog> training_;
  std::optional<Wait> wait_;
  absl::Time launched_at_;
  absl::Time progress_time_;
  int skipped_attempt_ = 0;
  int storage_faults_ = 0;  // The number since the last checkpoint.
  // When a back-off ends or a running job may grow. It is InfinitePast once that time has passed.
  absl::Time wake_at_ = absl::InfinitePast();
  bool demand_changed_ = true;
  bool unsaved_ = false;
};

}  // namespace dsv::coordinator
