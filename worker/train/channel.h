// The trainer's connection to its worker daemon. trainer.proto defines the messages.

#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>

#include "dsv/v1/trainer.pb.h"

namespace dsv::trainer {

// The requests that have arrived since the last call of TakeRequests.
struct Requests {
  bool stop = false;
  bool checkpoint = false;  // Whether to save a checkpoint before stopping.
  std::optional<v1::Layout> layout;
};

// A background thread reads the daemon's commands. SIGTERM counts as a request to checkpoint and
// stop. The process exits if the daemon dies. The channel is thread-safe and is never destroyed.
class Channel {
 public:
  // Uses length-delimited messages on the socket `fd`. Without `fd`, it uses JSON lines on stdin
  // and stdout, and the end of stdin does not end the process.
  static Channel& Open(std::optional<int> fd);

  v1::RankAssignment AwaitAssignment();
  Requests TakeRequests();
  bool StopIsRequested();  // Unlike TakeRequests, this does not clear the request.

  void Send(const v1::TrainerEvent& event);
  void SendWarning(const std::string& warning);  // Also logs the warning.
  // Repeated reports of one activity are limited to a few per second. The last is always sent.
  void SendProgress(v1::Activity activity);
  void SetStep(int64_t step);  // Sets the last completed step, for progress reports.

 private:
  explicit Channel(std::optional<int> fd) : fd_(fd) {}

  void ReadMessages();
  void ReadJsonLines();
  [[noreturn]] void SendThinnedProgress();
  void Handle(const v1::TrainerCommand& command);

  const std::optional<int> fd_;
  std::mutex send_mutex_;
  bool ended_ = false;  // The last event has been sent. Guarded by send_mutex_.

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable assigned_;
  std::optional<v1::RankAssignment> assignment_;
  Requests requests_;
  v1::Progress progress_;
  bool progress_unsent_ = false;
};

}  // namespace dsv::trainer
