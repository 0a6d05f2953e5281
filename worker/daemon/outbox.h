#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>

#include "absl/time/time.h"
#include "dsv/v1/worker_service.pb.h"

namespace dsv::daemon {

// Numbers the ranks' reports and keeps each until the coordinator has stored it. Thread-safe.
//
// At its capacity, it drops new log lines and attention statistics. At four times its capacity it
// also drops step metrics, and at five times also checkpoint reports, since the coordinator can
// find checkpoints on storage. It never drops the report that a rank has exited.
class Outbox {
 public:
  explicit Outbox(size_t capacity_bytes = size_t{64} << 20) : capacity_bytes_(capacity_bytes) {}

  // Returns the report's number.
  int64_t Push(v1::RankReport report);

  // Returns the oldest reports numbered above `sequence`, waiting up to `timeout` for the first.
  v1::RankReports After(int64_t sequence, absl::Duration timeout);

  void Acknowledge(int64_t sequence);

  struct Backlog {
    int64_t acknowledged = 0;
    int64_t reports = 0;
    int64_t checkpoints = 0;
    int64_t dropped = 0;
  };
  Backlog backlog() const;

 private:
  struct Entry {
    int64_t sequence;
    bool checkpoint;
    std::string bytes;  // The serialized report, which is much smaller than the parsed one.
  };

  const size_t capacity_bytes_;
  mutable std::mutex mutex_;  // Guards all that follows.
  std::condition_variable pushed_;
  std::deque<Entry> entries_;
  size_t bytes_ = 0;
  int64_t last_sequence_ = 0;
  Backlog backlog_;
};

}  // namespace dsv::daemon
