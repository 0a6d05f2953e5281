#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/system/files.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::daemon {

// The daemon's end of a trainer's socket pair. No call blocks, whatever the trainer does.
class TrainerChannel {
 public:
  static constexpr size_t kMaxEventBytes = 8 << 20;
  static constexpr int kAllReads = 128;  // Enough reads to empty a socket's buffer.

  explicit TrainerChannel(UniqueFd socket) : socket_(std::move(socket)) {}

  // Returns -1 once the trainer has closed its end or broken the protocol.
  int fd() const { return socket_.get(); }
  bool has_unsent() const { return !unsent_.empty(); }

  void Queue(const v1::TrainerCommand& command);

  // Writes as much of the queue as the socket takes.
  void Flush();

  // Appends the events that have arrived, or returns DATA_LOSS if they cannot be parsed. It reads
  // at most `max_reads` times 64 KiB, so a flood from the trainer cannot block the caller.
  absl::Status Receive(std::vector<v1::TrainerEvent>& events, int max_reads = kAllReads);

 private:
  absl::Status ParseReceived(std::vector<v1::TrainerEvent>& events);

  UniqueFd socket_;
  std::string unsent_;
  std::string received_;
};

}  // namespace dsv::daemon
