#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/rpc/tokens.h"
#include "coordinator/cluster/job_table.h"
#include "coordinator/scheduling/admission.h"
#include "coordinator/scheduling/membership.h"

namespace dsv::coordinator {

struct ClusterOptions {
  std::filesystem::path runs_folder;  // For jobs that name no output.
  absl::Duration lease = absl::Seconds(8);
  int max_open_jobs = 10'000;
  layout::Links links;  // See JobContext.
  absl::Duration set_aside = absl::Minutes(5);
  absl::Duration keep_ended = absl::Hours(24 * 30);  // Zero keeps ended jobs forever.
  bool adopt_workers = false;           // Whether to take workers that belong to another cluster.
  std::map<std::string, int> max_gpus;  // For each user who has a limit.
};

// Holds the jobs and the workers, and schedules jobs onto workers. It has no thread or clock of its
// own. One thread passes it the time and each request or report, and then calls Commit.
class Cluster {
 public:
  // Messages for workers, each with its stream.
  using Orders = std::vector<std::pair<std::shared_ptr<WorkerStream>, v1::CoordinatorMessage>>;

  // Loads the jobs and workers from `store`. Timers use `now`, which must never jump. The times
  // that people see use `wall`.
  Cluster(ClusterOptions options, Store& store, absl::Time now, absl::Time wall);

  // Call this at least a few times a second.
  void SetTime(absl::Time now, absl::Time wall);

  // Handles deadlines, schedules jobs, and stores every change. It returns the orders for workers,
  // which are safe to send now that their causes are on disk. After an error, memory and the store
  // disagree, and the cluster must not be used again.
  absl::StatusOr<Orders> Commit();

  // Planning changes nothing, so it need not wait for a commit.
  std::vector<PlanTask> TakePlans() { return std::exchange(context_.plans, {}); }
  // Folder tasks need no commit either, since each checks the folder's contents before it acts.
  std::vector<FolderTask> TakeFolderTasks() { return std::exchange(context_.folder_tasks, {}); }

  // These methods handle users' requests, and job_service.proto lists their errors. CreateJob
  // returns the job as it is before scheduling.
  absl::StatusOr<v1::Job> CreateJob(Candidate candidate, bool validate_only,
                                    const rpc::User& user = {});
  // Finds the job that `request_id` created. ALREADY_EXISTS if its spec or user was different.
  absl::StatusOr<std::optional<v1::Job>> FindRequest(const std::string& request_id,
                                                     const std::string& digest,
                                                     const rpc::User& user);
  absl::Status CancelJob(const std::string& job_id, bool checkpoint = true,
                         const rpc::User& user = {});
  absl::Status PauseJob(const std::string& job_id, const rpc::User& user = {});
  absl::Status ResumeJob(const std::string& job_id, const rpc::User& user = {});
  absl::Status DeleteJob(const std::string& job_id, const rpc::User& user = {});
  absl::StatusOr<v1::Worker> SetDrained(const std::string& worker_id, bool drained);

  // These methods handle workers' messages. A stream that breaks the protocol is closed.
  void Receive(const std::shared_ptr<WorkerStream>& stream, const v1::WorkerMessage& message);
  void Disconnect(const WorkerStream& stream);
  // Call this when the cluster is no longer used, so that its workers look for another coordinator.
  void CloseStreams(const absl::Status& status);

  void RecordDecision(const PlanTask& task, absl::StatusOr<planner::Decision> decision);
  void RecordFolderResult(const FolderResult& result);

  const Membership& membership() const { return membership_; }
  const std::map<std::string, Job>& open_jobs() const { return jobs_.jobs(); }
  const Totals& totals() const { return context_.totals; }

 private:
  // cluster_users.cc
  absl::StatusOr<Job*> FindOpenJob(const std::string& job_id);
  absl::Status CheckOwner(const std::string& job_id, const rpc::User& user);
  absl::Status CheckRoomFor(const JobRecord& record);
  std::string NewJobId();

  // cluster.cc
  void ExpireEndedJobs();
  void PostponeExpiry();
  void AdvanceJobs();
  void Reserve(const Job& job);
  void Reschedule();
  void Launch(Job& job, const std::vector<Member*>& members);

  // cluster_workers.cc
  absl::Status Register(const std::shared_ptr<WorkerStream>& stream,
                        const v1::Registration& registration);
  absl::Status CheckCluster(const v1::Registration& registration);
  void StopStray(Member& member, const v1::RankId& id);
  void SetAsideExcluded();
  void RecordHeartbeat(Member& member, const v1::Heartbeat& heartbeat);
  void RecordReport(Member& member, const v1::RankReport& report);
  void ExpireWorkers();
  void LoseRanks(const Member& member, const std::string& reason);
  void Evacuate(const Member& member);
  void Send(Member& member, v1::CoordinatorMessage message);
  Member* MemberOn(const WorkerStream& stream);

  ClusterOptions options_;
  JobContext context_;
  Membership membership_;
  JobTable jobs_;
  std::map<const WorkerStream*, std::string> worker_of_stream_;
  Orders unsent_;
  int64_t last_queue_position_ = 0;
  absl::Time expire_jobs_at_ = absl::InfinitePast();
  absl::Time warn_of_strangers_at_ = absl::InfinitePast();
  bool reschedule_ = true;
};

}  // namespace dsv::coordinator
