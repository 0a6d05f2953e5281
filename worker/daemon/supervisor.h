#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/rpc/metrics_page.h"
#include "dsv/v1/worker_service.pb.h"
#include "worker/daemon/outbox.h"
#include "worker/daemon/ranks/rank.h"
#include "worker/daemon/slots.h"

namespace dsv::daemon {

// Manages a daemon's slots, each of which runs at most one rank, whatever the coordinator orders.
// Destroying it kills all ranks. It is thread-safe, and no call waits for a trainer.
class Supervisor {
 public:
  Supervisor(RankOptions options, std::vector<LocalSlot> slots, Outbox& outbox);

  // Carries out an order to start a rank, stop it, or change its parallel layout.
  void Obey(const v1::CoordinatorMessage& message);

  // Asks every rank to checkpoint and exit, and starts no more.
  void Leave();
  void KillAll(const std::string& reason);

  bool leaving() const;
  int running() const;
  bool may_have_work_to_save() const;

  // Fills in the registration's slots, ranks and `leaving` flag.
  void Describe(v1::Registration& registration) const;
  v1::Heartbeat MakeHeartbeat() const;
  void AddMetrics(rpc::MetricsPage& page) const;

 private:
  struct Held {
    int slot;
    std::unique_ptr<Rank> rank;
  };

  void Start(const v1::StartRank& start);
  Rank* Find(const v1::RankId& id) const;

  const RankOptions options_;
  const std::vector<LocalSlot> slots_;
  Outbox& outbox_;

  mutable std::mutex mutex_;  // Guards all that follows.
  std::list<Held> held_;      // Ranks stay here until the coordinator acknowledges their exits.
  bool leaving_ = false;
  int64_t started_ = 0;
};

}  // namespace dsv::daemon
