#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "common/rpc/channel.h"
#include "dsv/v1/worker_service.pb.h"
#include "worker/daemon/outbox.h"
#include "worker/daemon/supervisor.h"

namespace dsv::daemon {

// Keeps a daemon attached to its coordinator, on threads of its own: commands go to the
// supervisor, and the outbox's reports go the other way. It opens a new stream whenever one breaks
// or falls silent, and never touches a rank on that account.
class CoordinatorLink {
 public:
  // `identity` lacks what Supervisor::Describe sets.
  CoordinatorLink(rpc::ChannelOptions channel, v1::Registration identity, Supervisor& supervisor,
                  Outbox& outbox);
  ~CoordinatorLink();

  // OK while it is attached; otherwise why it is not.
  absl::Status status() const;

 private:
  class Session;

  void Run();
  absl::Status RunSession();
  void SetStatus(const absl::Status& status);
  // False once the link is being destroyed.
  bool Pause(absl::Duration duration);

  const rpc::ChannelOptions channel_;
  const v1::Registration identity_;
  Supervisor& supervisor_;
  Outbox& outbox_;

  mutable std::mutex mutex_;  // Guards the next two.
  absl::Status status_ = absl::UnavailableError("not attached yet");
  bool closing_ = false;
  std::condition_variable closed_;
  std::thread thread_;
};

}  // namespace dsv::daemon
