#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "dsv/v1/worker_service.pb.h"
#include "worker/daemon/outbox.h"
#include "worker/daemon/ranks/log_splitter.h"
#include "worker/daemon/ranks/program_rank.h"
#include "worker/daemon/ranks/progress_watch.h"
#include "worker/daemon/ranks/trainer_channel.h"
#include "worker/daemon/ranks/trainer_launch.h"
#include "worker/daemon/storage_check.h"

namespace dsv::daemon {

struct RankOptions {
  LaunchOptions launch;
  absl::Duration silence = absl::Seconds(7);  // See ProgressWatch.
  // The time that ranks get to checkpoint after the daemon, or a program, is sent SIGTERM.
  absl::Duration grace = absl::Minutes(10);
};

// Supervises one rank's process (DSV's trainer or a user's program) from launch to exit, on a
// background thread. It puts the process's events and output in the outbox. The last report is
// always the exit, which is sent only once the process is gone. Thread-safe.
class Rank {
 public:
  Rank(RankOptions options, LocalSlot slot, v1::RankAssignment assignment, Outbox& outbox);
  ~Rank();

  void Send(v1::TrainerCommand command);
  void Kill(const std::string& reason);

  const v1::RankId& id() const { return id_; }
  // Lists this rank as `stalled` if it is slow, and also as `overdue` if it seems hung.
  void DescribeHealth(v1::Heartbeat& heartbeat) const;
  // Returns false for a trainer that is still loading or joining its peers, and once it has exited.
  bool may_have_work_to_save() const { return has_begun_ && !exit_sequence(); }
  // Returns the sequence number of the rank's exit report, or nullopt until it has exited.
  std::optional<int64_t> exit_sequence() const;

 private:
  v1::RankExit Run();
  v1::RankExit RunTrainer();
  // Returns the exit to report if the rank's storage cannot be used.
  std::optional<v1::RankExit> FindStorageFault(StorageCheck check, absl::Duration patience) const;
  bool killed() const;
  void SetHealth(ProgressWatch::Health health);
  ExitStatus Supervise(LaunchedTrainer& trainer, TrainerChannel& channel);
  void TakeOrders(LaunchedTrainer& trainer, TrainerChannel& channel);
  void ReadEvents(TrainerChannel& channel, int max_reads);
  void ReadOutput(UniqueFd& output);
  void CheckHealth(pid_t pid, absl::Duration elapsed);
  void CheckProgram(absl::Duration elapsed);
  void ReportLines(std::vector<std::string> lines);
  v1::RankReport NewReport() const;

  const RankOptions options_;
  const LocalSlot slot_;
  const v1::RankId id_;
  Outbox& outbox_;
  const UniqueFd wake_;  // An eventfd that wakes the rank's thread.

  std::atomic<bool> has_begun_ = false;
  mutable std::mutex mutex_;  // Guards the next five members.
  std::vector<v1::TrainerCommand> commands_;
  std::string kill_reason_;
  std::optional<int64_t> exit_sequence_;
  ProgressWatch::Health health_ = ProgressWatch::Health::kWell;
  v1::StalledRank stall_;

  // Only the rank's own thread uses the members below.
  v1::RankAssignment assignment_;
  LogSplitter log_;
  ProgressWatch watch_;
  v1::Progress progress_;
  bool progressed_ = false;  // Whether the rank has progressed since the last check.
  v1::RankExit last_word_;
  absl::Duration lingered_;
  std::optional<ProgramRank> program_;  // Absent for DSV's trainer.
  bool warned_of_flood_ = false;

  std::thread thread_;
};

}  // namespace dsv::daemon
