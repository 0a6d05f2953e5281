#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "common/system/subprocess.h"
#include "dsv/v1/worker_service.pb.h"

namespace dsv::daemon {

// Tracks the state of one rank of a user's own training program. The program need not send the
// daemon any reports; a program that uses `dsv.job` reports throughout its training loop. This
// class reads no clock.
class ProgramRank {
 public:
  // A report costs 1, plus 1 for each KiB of its size. A warning costs 100.
  static constexpr int kReportsPerSecond = 1000;
  static constexpr int kBurstReports = 5000;

  explicit ProgramRank(int64_t job_steps) : job_steps_(job_steps) {}

  void Record(const v1::TrainerEvent& event);
  void Pass(absl::Duration elapsed);

  // Whether the program is between its first step and the end of its loop. Only then does it obey
  // commands, and only then does silence count as a hang.
  bool in_loop() const { return last_step_ && !finished_step_; }
  // While this is true the daemon reads no reports, so that a flood slows only the program itself.
  bool reports_too_fast() const { return allowance_ < 0; }

  // Records a request to stop. Returns true if the caller must send SIGTERM.
  bool AskToStop();
  // Returns the time since that SIGTERM, or zero if none was sent.
  absl::Duration terminated_for() const { return terminated_for_.value_or(absl::ZeroDuration()); }

  // `description` says how the process ended. `killed` means that the daemon killed it.
  v1::RankExit Outcome(const ExitStatus& status, const std::string& description, bool killed) const;

 private:
  int64_t job_steps_;
  std::optional<int64_t> last_step_;
  std::optional<int64_t> finished_step_;
  bool asked_to_stop_ = false;
  std::optional<absl::Duration> terminated_for_;
  double allowance_ = kBurstReports;
};

}  // namespace dsv::daemon
