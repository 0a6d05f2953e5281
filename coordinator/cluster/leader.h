#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "coordinator/cluster/control_loop.h"
#include "coordinator/store/store_reader.h"

namespace dsv::coordinator {

// The state that a coordinator has only while it is the leader. With SQLite it always leads.
struct Leader {
  Leader(const ClusterOptions& options, std::unique_ptr<Store> writing,
         std::unique_ptr<StoreReader> reading)
      : store(std::move(writing)), reader(std::move(reading)), loop(options, *store) {}

  const std::unique_ptr<Store> store;  // Only the loop's thread uses it.
  const std::unique_ptr<StoreReader> reader;
  ControlLoop loop;
};

// Gives the servers the current Leader. It is thread-safe.
class Leadership {
 public:
  // UNAVAILABLE while this coordinator is a standby.
  absl::StatusOr<std::shared_ptr<Leader>> Get() const {
    const std::lock_guard lock(mutex_);
    if (leader_) return leader_;
    return absl::UnavailableError("this coordinator is standing by");
  }

  void Set(std::shared_ptr<Leader> leader) {
    const std::lock_guard lock(mutex_);
    leader_.swap(leader);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Leader> leader_;
};

}  // namespace dsv::coordinator
