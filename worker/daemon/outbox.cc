#include "worker/daemon/outbox.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/rpc/protocol.h"

namespace dsv::daemon {
namespace {

constexpr size_t kBatchBytes = 256 << 10;

bool Fits(const v1::RankReport& report, size_t held_bytes, size_t capacity_bytes) {
  const v1::TrainerEvent& event = report.event();
  if (report.has_log() || event.has_sparsity()) return held_bytes < capacity_bytes;
  // A user's program can send any number of events, so even these important ones have a limit.
  if (event.has_checkpoint() || event.has_started()) return held_bytes < 5 * capacity_bytes;
  return !report.has_event() || held_bytes < 4 * capacity_bytes;
}

}  // namespace

int64_t Outbox::Push(v1::RankReport report) {
  *report.mutable_time() = rpc::ToTimestamp(absl::Now());
  const std::lock_guard lock(mutex_);
  report.set_sequence(++last_sequence_);
  if (!Fits(report, bytes_, capacity_bytes_)) {
    ++backlog_.dropped;
    return last_sequence_;
  }
  entries_.push_back({last_sequence_, report.event().has_checkpoint(), report.SerializeAsString()});
  bytes_ += entries_.back().bytes.size();
  ++backlog_.reports;
  backlog_.checkpoints += entries_.back().checkpoint;
  pushed_.notify_all();
  return last_sequence_;
}

v1::RankReports Outbox::After(int64_t sequence, absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  pushed_.wait_for(lock, absl::ToChronoMilliseconds(timeout),
                   [&] { return !entries_.empty() && entries_.back().sequence > sequence; });
  v1::RankReports batch;
  size_t bytes = 0;
  for (auto entry = std::ranges::upper_bound(entries_, sequence, {}, &Entry::sequence);
       entry != entries_.end() && bytes < kBatchBytes; ++entry) {
    batch.add_reports()->ParseFromString(entry->bytes);
    bytes += entry->bytes.size();
  }
  return batch;
}

void Outbox::Acknowledge(int64_t sequence) {
  const std::lock_guard lock(mutex_);
  backlog_.acknowledged = std::max(backlog_.acknowledged, sequence);
  for (; !entries_.empty() && entries_.front().sequence <= sequence; entries_.pop_front()) {
    bytes_ -= entries_.front().bytes.size();
    --backlog_.reports;
    backlog_.checkpoints -= entries_.front().checkpoint;
  }
}

Outbox::Backlog Outbox::backlog() const {
  const std::lock_guard lock(mutex_);
  return backlog_;
}

}  // namespace dsv::daemon
