// Elects a leader among the coordinators on one PostgreSQL database. The leader owns the only row
// of the table `leader`, and increments its `beat` in every transaction. A standby takes the row,
// with a higher term, once the leader disconnects or `beat` is unchanged for a lease period. The
// old leader's next commit then finds no row of its term, and fails. No clocks are compared.

#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/store/database.h"

namespace dsv::coordinator {

class Election {
 public:
  static constexpr absl::Duration kLease = absl::Seconds(5);
  static constexpr absl::Duration kBeatInterval = absl::Milliseconds(500);

  // The connection's name must be unique.
  explicit Election(Database& database) : database_(database) {}

  // Call a few times a second. Returns the term once this connection leads.
  absl::StatusOr<std::optional<int64_t>> Poll(absl::Time now);

 private:
  Database& database_;
  int64_t seen_term_ = -1;
  int64_t seen_beat_ = -1;
  absl::Time seen_at_;
};

// Advances the beat, as part of any open transaction. ABORTED if `term` is over.
absl::Status RenewLease(Database& database, int64_t term);

}  // namespace dsv::coordinator
