#include "coordinator/store/election.h"

#include "common/system/status_macros.h"

namespace dsv::coordinator {

absl::StatusOr<std::optional<int64_t>> Election::Poll(absl::Time now) {
  DSV_ASSIGN_OR_RETURN(
      const Database::Rows rows,
      database_.Query("SELECT term, beat, (SELECT count(*) FROM pg_stat_activity "
                      "WHERE application_name = holder AND holder != '') FROM leader",
                      {}));
  for (const std::vector<Database::Cell>& leader : rows) {
    if (leader[0].integer != seen_term_ || leader[1].integer != seen_beat_) seen_at_ = now;
    seen_term_ = leader[0].integer;
    seen_beat_ = leader[1].integer;
    const bool connected = leader[2].integer > 0;
    if (connected && now - seen_at_ < kLease) return std::nullopt;
  }
  // End the old leader's connections. If it froze inside a transaction, it still holds row locks.
  DSV_RETURN_IF_ERROR(
      database_.Run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity, leader "
                    "WHERE application_name = holder AND holder != '' AND term = ? AND beat = ?",
                    {seen_term_, seen_beat_}));
  // The term is at least the database's time in ms, so it increases even after restoring a backup.
  DSV_ASSIGN_OR_RETURN(
      const int64_t term,
      database_.Integer("UPDATE leader SET holder = current_setting('application_name'), "
                        "term = greatest(term + 1, (1000 * extract(epoch FROM now()))::BIGINT) "
                        "WHERE term = ? AND beat = ? RETURNING term",
                        {seen_term_, seen_beat_}));
  return term == 0 ? std::nullopt : std::optional(term);
}

absl::Status RenewLease(Database& database, int64_t term) {
  DSV_ASSIGN_OR_RETURN(
      const int64_t held,
      database.Integer("UPDATE leader SET beat = beat + 1 WHERE term = ? RETURNING term", {term}));
  return held == term ? absl::OkStatus() : absl::AbortedError("another coordinator has taken over");
}

}  // namespace dsv::coordinator
