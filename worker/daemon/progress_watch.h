#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/time/time.h"

namespace dsv::daemon {

// What the kernel says of a process.
struct ProcessSample {
  char state = 'R';  // As in proc(5): its main thread's, or 'D' if any waits for a disk.
  absl::Duration cpu_time;
};
std::optional<ProcessSample> SampleProcess(pid_t pid);

// Tells a rank that has hung from one that is merely slow. It reads no clock.
class ProgressWatch {
 public:
  struct Options {
    // For a process that is stopped, or that sleeps in the middle of training.
    absl::Duration silence;
    // For any other: a hung NCCL collective spins, and so looks busy.
    absl::Duration hang;
  };

  enum class Health {
    kWell,
    kOverdue,  // It may only be waiting for another rank.
    kFrozen,   // It has been stopped by a signal, so it certainly does no work.
  };

  explicit ProgressWatch(const Options& options) : options_(options) {}

  // The rank has made progress, and is now doing `activity`.
  void RecordProgress(const std::string& activity);

  // Call a few times a second with the time since the last call.
  Health Check(absl::Duration elapsed, const ProcessSample& sample);

 private:
  Options options_;
  bool training_ = false;
  int training_reports_ = 0;
  absl::Duration cpu_time_;
  absl::Duration quiet_for_;
  absl::Duration idle_for_;
  absl::Duration stopped_for_;
  // Pauses that the rank came back from show what is normal for this job.
  absl::Duration longest_quiet_;
  absl::Duration longest_idle_;
};

}  // namespace dsv::daemon
