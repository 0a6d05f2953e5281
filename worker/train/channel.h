// A trainer's end of trainer.proto.

#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>

#include "dsv/v1/trainer.pb.h"

namespace dsv::trainer {

// What has been asked since the last look.
struct Requests {
  bool stop = false;
  bool checkpoint = false;  // Before stopping.
  std::optional<v1::Layout> layout;
};

// A thread reads the commands, so nothing waits for one. SIGTERM counts as a request to checkpoint
// and stop. The process exits if its daemon goes away. Thread-safe; it is never destroyed.
class Channel {
 public:
  // Length-delimited messages on the socket `fd`. With none, JSON lines on stdin and stdout, where
  // the end of the input only means that there are no more commands.
  static Channel& Open(std::optional<int> fd);

  v1::RankAssignment AwaitAssignment();
  Requests TakeRequests();
  bool StopIsRequested();  // It takes nothing.

  void Send(const v1::TrainerEvent& event);
  void SendWarning(const std::string& warning);  // It is logged too.
  // Repeats of one activity are thinned to a few a second, of which the last is always sent.
  void SendProgress(v1::Activity activity);
  void SetStep(int64_t step);  // The last one taken, for the reports of progress.

 private:
  explicit Channel(std::optional<int> fd) : fd_(fd) {}

  void ReadMessages();
  void ReadJsonLines();
  [[noreturn]] void SendThinnedProgress();
  void Handle(const v1::TrainerCommand& command);

  const std::optional<int> fd_;
  std::mutex send_mutex_;
  bool ended_ = false;  // The last event has been sent. Guarded by send_mutex_.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable assigned_;
  std::optional<v1::RankAssignment> assignment_;
  Requests requests_;
  v1::Progress progress_;
  bool progress_unsent_ = false;
};

}  // namespace dsv::trainer
