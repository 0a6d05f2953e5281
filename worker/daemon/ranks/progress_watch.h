#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::daemon {

// A process's state and counters, read from /proc.
struct ProcessSample {
  char state = 'R';  // The main thread's state, as in proc(5), or 'D' if any thread waits on I/O.
  absl::Duration cpu_time;
  int64_t bytes_moved = 0;  // Bytes read from and written to files.
};
std::optional<ProcessSample> SampleProcess(pid_t pid);

// Distinguishes a hung rank from a slow one. It reads no clock.
class ProgressWatch {
 public:
  struct Options {
    // The time without progress allowed for a process that is suspended, or asleep during training.
    absl::Duration silence;
    // The time limit for any other process. A hung NCCL collective spins, and so looks busy.
    absl::Duration hang;
  };

  enum class Health {
    kWell,
    kSlow,     // Its step has lasted several times as long as any before it.
    kOverdue,  // It has passed a time limit, but may only be waiting for another rank.
    kFrozen,   // It has been stopped by a signal, so it certainly does no work.
  };

  explicit ProgressWatch(const Options& options) : options_(options) {}

  // Records that the rank made progress, has completed `step`, and is now doing `activity`.
  void RecordProgress(v1::Activity activity, int64_t step = 0);

  // Call this instead of Check if there has been progress since the last call of either.
  void RecordBusy(absl::Duration elapsed) {
    if (training_) step_for_ += elapsed;
  }

  // Call a few times a second with the time since the last call.
  Health Check(absl::Duration elapsed, const ProcessSample& sample);

  bool asleep() const { return idle_for_ > absl::ZeroDuration(); }

 private:
  Options options_;
  bool training_ = false;
  int training_reports_ = 0;
  absl::Duration cpu_time_;
  int64_t bytes_moved_ = 0;  // The I/O counter when I/O last counted as progress.
  int64_t step_ = 0;
  int steps_seen_ = 0;
  absl::Duration step_for_;
  absl::Duration quiet_for_;
  absl::Duration idle_for_;
  absl::Duration stopped_for_;
  // The longest pauses that the rank has recovered from. The time limits grow with them.
  absl::Duration longest_quiet_;
  absl::Duration longest_idle_;
  absl::Duration longest_step_;
};

}  // namespace dsv::daemon
