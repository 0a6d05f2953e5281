#include "coordinator/store/schema.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "common/version.h"

namespace dsv::coordinator {
namespace {

constexpr int64_t kApplicationId = 0x44535643;  // "DSVC"

// Entry i leads from version i to i + 1. Append to change the schema; never edit an entry.
constexpr std::array kMigrations = {R"(
  CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id TEXT NOT NULL UNIQUE,
    request_id TEXT UNIQUE,
    output TEXT NOT NULL,
    state INTEGER NOT NULL,
    record BLOB NOT NULL);
  CREATE INDEX jobs_by_output ON jobs (output);
  CREATE INDEX jobs_by_state ON jobs (state);

  CREATE TABLE workers (worker_id TEXT PRIMARY KEY, record BLOB NOT NULL);

  CREATE TABLE events (
    job_id TEXT, sequence INTEGER, series INTEGER NOT NULL, ordinal INTEGER NOT NULL,
    body BLOB NOT NULL, PRIMARY KEY (job_id, sequence));
  CREATE INDEX events_by_series ON events (job_id, series, ordinal);

  CREATE TABLE log_lines (
    job_id TEXT, sequence INTEGER, body BLOB NOT NULL, PRIMARY KEY (job_id, sequence));

  CREATE TABLE snapshots (
    job_id TEXT, ordinal INTEGER, step INTEGER NOT NULL, body BLOB NOT NULL,
    PRIMARY KEY (job_id, ordinal));
  CREATE INDEX snapshots_by_step ON snapshots (job_id, step, ordinal);

  CREATE TABLE layouts (
    job_id TEXT, version INTEGER, body BLOB NOT NULL, PRIMARY KEY (job_id, version));
)"};

}  // namespace

absl::Status MigrateSchema(Database& database) {
  DSV_ASSIGN_OR_RETURN(const int64_t application, database.Integer("PRAGMA application_id"));
  DSV_ASSIGN_OR_RETURN(const int64_t tables,
                       database.Integer("SELECT count(*) FROM sqlite_master"));
  DSV_ASSIGN_OR_RETURN(int64_t version, database.Integer("PRAGMA user_version"));
  if (version < 0 || (tables > 0 && application != kApplicationId)) {
    return absl::FailedPreconditionError("the database is not a DSV coordinator's");
  }
  if (version > std::ssize(kMigrations)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the database has schema version ", version, ", and DSV ", std::string(Version()),
        " knows versions up to ", kMigrations.size(), "; run a newer dsv-coordinator"));
  }
  DSV_RETURN_IF_ERROR(database.RunScript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"));
  for (; version < std::ssize(kMigrations); ++version) {
    DSV_RETURN_IF_ERROR(database.RunScript(
        absl::StrCat("BEGIN;", kMigrations.at(version), "PRAGMA application_id = ", kApplicationId,
                     "; PRAGMA user_version = ", version + 1, "; COMMIT")));
  }
  return absl::OkStatus();
}

}  // namespace dsv::coordinator
