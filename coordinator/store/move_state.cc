#include "coordinator/store/move_state.h"

#include <unistd.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "common/rpc/clock.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "coordinator/store/election.h"
#include "coordinator/store/schema.h"

namespace dsv::coordinator {
namespace {

struct Table {
  const char* name;
  const char* columns;
  std::string_view kinds;  // For each column: an integer, bytes, or bytes that may be null.
};

constexpr std::array<Table, 7> kTables = {
    {{"cluster", "id", "b"},
     {"jobs", "job_id, request_id, output, state, record, ended", "bnbibi"},
     {"workers", "worker_id, record", "bb"},
     {"events", "job_id, sequence, series, ordinal, body", "biiib"},
     {"log_lines", "job_id, sequence, body", "bib"},
     {"snapshots", "job_id, ordinal, step, body", "biib"},
     {"layouts", "job_id, version, body", "bib"}}};

absl::Status Copy(const Table& table, Database& from, Database& to) {
  std::string insert = absl::StrCat("INSERT INTO ", table.name, " (", table.columns, ") VALUES (");
  for (const char kind : table.kinds) insert += kind == 'n' ? "nullif(?, '')," : "?,";
  insert.back() = ')';
  DSV_RETURN_IF_ERROR(to.Run(absl::StrCat("DELETE FROM ", table.name)));
  // In the order of their rows, which is the order that jobs are listed in.
  return from.Run(absl::StrCat("SELECT ", table.columns, " FROM ", table.name, " ORDER BY rowid"),
                  {}, [&](const Database::Row& row) {
                    Database::Values values;
                    for (const char kind : table.kinds) {
                      const int column = static_cast<int>(values.size());
                      values.push_back(kind == 'i' ? Database::Value(row.Integer(column))
                                                   : Database::Value(row.Bytes(column)));
                    }
                    return to.Run(insert, values);
                  });
}

absl::StatusOr<int64_t> CopyAll(const std::filesystem::path& file, const std::string& url) {
  DSV_ASSIGN_OR_RETURN(const std::unique_ptr<Database> from, OpenSqlite(file));
  DSV_RETURN_IF_ERROR(MigrateSqlite(*from));
  DSV_ASSIGN_OR_RETURN(const auto to, OpenPostgres(url, absl::StrCat("dsv-move-", getpid())));
  DSV_RETURN_IF_ERROR(MigratePostgres(*to));
  DSV_RETURN_IF_ERROR(to->Run("BEGIN"));
  DSV_ASSIGN_OR_RETURN(const auto term, Election(*to).Poll(rpc::MonotonicNow()));
  if (!term) return absl::FailedPreconditionError("a coordinator is using --database; stop it");
  DSV_ASSIGN_OR_RETURN(const int64_t held, to->Integer("SELECT count(*) FROM jobs"));
  if (held > 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("--database already holds ", held, " jobs; allowed: one that holds none"));
  }
  for (const Table& table : kTables) DSV_RETURN_IF_ERROR(Copy(table, *from, *to));
  DSV_RETURN_IF_ERROR(to->Run("COMMIT"));
  return to->Integer("SELECT count(*) FROM jobs");
}

}  // namespace

absl::StatusOr<int64_t> MoveState(const std::filesystem::path& file, const std::string& url) {
  if (access(file.c_str(), R_OK) != 0) {
    return absl::InvalidArgumentError(FileError("read", file).message());
  }
  DSV_ASSIGN_OR_RETURN(const int64_t jobs, CopyAll(file, url));
  DSV_RETURN_IF_ERROR(RenameDurably(file, file.string() + ".moved"));
  return jobs;
}

}  // namespace dsv::coordinator
