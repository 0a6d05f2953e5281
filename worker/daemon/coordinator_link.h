#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "common/rpc/channel.h"
#include "dsv/v1/worker_service.pb.h"
#include "worker/daemon/outbox.h"
#include "worker/daemon/supervisor.h"

namespace dsv::daemon {

// Keeps the worker daemon connected to its coordinator, using background threads. It passes
// commands to the supervisor and sends the outbox's reports. If a stream breaks or goes silent, it
// reconnects, trying each address in turn, while the ranks keep running.
class CoordinatorLink {
 public:
  // Supervisor::Describe fills in the rest of `identity`. With `owner_only`, the link rejects a
  // coordinator that another user of this machine runs.
  CoordinatorLink(const rpc::ChannelOptions& channel, bool owner_only, v1::Registration identity,
                  Supervisor& supervisor, Outbox& outbox);
  ~CoordinatorLink();

  // Returns OK while connected, and otherwise the reason for being disconnected.
  absl::Status status() const;
  // Whether the coordinator has recorded that the daemon is shutting down.
  bool said_goodbye() const { return said_goodbye_; }

 private:
  class Session;

  void Run();
  absl::Status RunSession();
  void SetStatus(const absl::Status& status);
  // Sleeps for `duration`. Returns false if the link is being destroyed.
  bool Pause(absl::Duration duration);

  const std::vector<rpc::ChannelOptions> coordinators_;
  const bool owner_only_;
  // Only one session at a time uses the next three members.
  size_t present_ = 0;
  std::vector<absl::Status> logged_;  // The last status logged for each coordinator.
  v1::Registration identity_;
  Supervisor& supervisor_;
  Outbox& outbox_;
  std::atomic<bool> said_goodbye_ = false;

  mutable std::mutex mutex_;  // Guards the next two members.
  absl::Status status_ = absl::UnavailableError("not attached yet");
  bool closing_ = false;
  std::condition_variable closed_;
  std::thread thread_;
};

}  // namespace dsv::daemon
