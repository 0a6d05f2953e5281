#include "coordinator/store/schema.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "common/system/status_macros.h"
#include "common/system/version.h"

namespace dsv::coordinator {
namespace {

constexpr int64_t kApplicationId = 0x44535643;  // "DSVC"

// Entry i migrates version i to i + 1. To change the schema, append an entry; never edit one.
constexpr std::array kMigrations = {
    R"(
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
)",
    // The cluster's id derives from its first job, if any, so a migrated backup gets the same id.
    R"(
  ALTER TABLE jobs ADD COLUMN ended INTEGER NOT NULL DEFAULT 0;
  UPDATE jobs SET ended = strftime('%s', 'now') WHERE state IN (6, 7, 8);
  CREATE INDEX jobs_by_end ON jobs (ended);

  CREATE TABLE cluster (id TEXT NOT NULL);
  INSERT INTO cluster VALUES (coalesce((SELECT job_id FROM jobs ORDER BY number LIMIT 1),
                                       lower(hex(randomblob(8)))));
)"};

// The migrations for PostgreSQL, whose first version equals SQLite's second.
constexpr std::array kPostgresMigrations = {R"(
  CREATE TABLE jobs (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id BYTEA NOT NULL UNIQUE,
    request_id BYTEA UNIQUE,
    output BYTEA NOT NULL,
    state BIGINT NOT NULL,
    record BYTEA NOT NULL,
    ended BIGINT NOT NULL);
  CREATE INDEX jobs_by_output ON jobs USING hash (output);
  CREATE INDEX jobs_by_state ON jobs (state);
  CREATE INDEX jobs_by_end ON jobs (ended);

  CREATE TABLE workers (worker_id BYTEA PRIMARY KEY, record BYTEA NOT NULL);

  CREATE TABLE events (
    job_id BYTEA, sequence BIGINT, series BIGINT NOT NULL, ordinal BIGINT NOT NULL,
    body BYTEA NOT NULL, PRIMARY KEY (job_id, sequence));
  CREATE INDEX events_by_series ON events (job_id, series, ordinal);

  CREATE TABLE log_lines (
    job_id BYTEA, sequence BIGINT, body BYTEA NOT NULL, PRIMARY KEY (job_id, sequence));

  CREATE TABLE snapshots (
    job_id BYTEA, ordinal BIGINT, step BIGINT NOT NULL, body BYTEA NOT NULL,
    PRIMARY KEY (job_id, ordinal));
  CREATE INDEX snapshots_by_step ON snapshots (job_id, step, ordinal);

  CREATE TABLE layouts (
    job_id BYTEA, version BIGINT, body BYTEA NOT NULL, PRIMARY KEY (job_id, version));

  CREATE TABLE cluster (id BYTEA NOT NULL);
  INSERT INTO cluster VALUES (convert_to(left(md5(gen_random_uuid()::text), 16), 'UTF8'));

  CREATE TABLE leader (term BIGINT NOT NULL, beat BIGINT NOT NULL, holder TEXT NOT NULL);
  INSERT INTO leader VALUES (0, 0, '');
)"};

absl::Status TooNew(int64_t version, size_t known) {
  return absl::FailedPreconditionError(absl::StrCat(
      "the database has schema version ", version, ", and DSV ", std::string(Version()),
      " knows versions up to ", known, "; run a newer dsv-coordinator"));
}

}  // namespace

absl::Status MigrateSqlite(Database& database) {
  DSV_ASSIGN_OR_RETURN(const int64_t application, database.Integer("PRAGMA application_id"));
  DSV_ASSIGN_OR_RETURN(const int64_t tables,
                       database.Integer("SELECT count(*) FROM sqlite_master"));
  DSV_ASSIGN_OR_RETURN(int64_t version, database.Integer("PRAGMA user_version"));
  if (version < 0 || (tables > 0 && application != kApplicationId)) {
    return absl::FailedPreconditionError("the database is not a DSV coordinator's");
  }
  if (version > std::ssize(kMigrations)) return TooNew(version, kMigrations.size());
  DSV_RETURN_IF_ERROR(database.RunScript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"));
  for (; version < std::ssize(kMigrations); ++version) {
    DSV_RETURN_IF_ERROR(database.RunScript(
        absl::StrCat("BEGIN;", kMigrations.at(version), "PRAGMA application_id = ", kApplicationId,
                     "; PRAGMA user_version = ", version + 1, "; COMMIT")));
  }
  return absl::OkStatus();
}

absl::Status MigratePostgres(Database& database) {
  // Two coordinators may start at once.
  DSV_RETURN_IF_ERROR(database.RunScript(
      absl::StrCat("BEGIN; SELECT pg_advisory_xact_lock(", kApplicationId,
                   "); CREATE TABLE IF NOT EXISTS dsv_schema (version BIGINT NOT NULL)")));
  DSV_ASSIGN_OR_RETURN(int64_t version, database.Integer("SELECT max(version) FROM dsv_schema"));
  if (version > std::ssize(kPostgresMigrations)) return TooNew(version, kPostgresMigrations.size());
  for (; version < std::ssize(kPostgresMigrations); ++version) {
    const absl::Status status = database.RunScript(absl::StrCat(
        kPostgresMigrations.at(version), "INSERT INTO dsv_schema VALUES (", version + 1, ")"));
    if (absl::IsInternal(status)) {
      return absl::FailedPreconditionError(
          absl::StrCat(status.message(), "; DSV needs a database of its own"));
    }
    DSV_RETURN_IF_ERROR(status);
  }
  return database.RunScript("COMMIT");
}

}  // namespace dsv::coordinator
