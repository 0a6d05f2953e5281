#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace dsv {

struct SpawnOptions {
  // argv[0] is the program's path; a name without a slash is looked up in PATH.
  std::vector<std::string> argv;
  // Changes to this process's environment; nullopt removes a variable.
  std::map<std::string, std::optional<std::string>> environment;
  // Maps each child descriptor to one of ours, which the caller must still close. By default stdin
  // is /dev/null, and stdout and stderr are inherited. No other descriptor is inherited.
  std::map<int, int> descriptors;
};

struct ExitStatus {
  int code = 0;    // Meaningful if `signal` is 0.
  int signal = 0;  // The signal that killed it.

  bool ok() const { return code == 0 && signal == 0; }
  // "exited with code 1" or "was killed by signal 9 (Killed)".
  std::string ToString() const;
};

// A child process that cannot outlive this one: it is killed when this object is destroyed, or when
// this process dies in any way. It leads a process group of its own, so a terminal's Ctrl-C does
// not reach it, and the rest of that group is killed when the child ends. It starts with default
// signal handling. Thread-safe, and any thread may spawn.
class Subprocess {
 public:
  // Returns once the program has been executed, or with the reason why it could not be.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Spawn(const SpawnOptions& options);

  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  pid_t pid() const { return pid_; }

  // Signals the child's process group. Does nothing once the child has been seen to end.
  void Signal(int signal);

  // Returns how the child ended, or nullopt while it runs.
  std::optional<ExitStatus> Poll();
  std::optional<ExitStatus> WaitFor(absl::Duration timeout);
  ExitStatus Wait();

  // SIGTERM, then SIGKILL after `grace`.
  ExitStatus Terminate(absl::Duration grace);

 private:
  explicit Subprocess(pid_t pid) : pid_(pid) {}

  const pid_t pid_;
  std::mutex mutex_;
  std::optional<ExitStatus> exit_;  // Guarded by mutex_. Once it is set, pid_ may be reused.
};

}  // namespace dsv
