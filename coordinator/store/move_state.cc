#include "coordinator/store/move_state.h"

#include <unistd.h>

#include <array>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/rpc/clock.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "coordinator/store/election.h"
#include "coordinator/store/schema.h"

namespace dsv::coordinator {
namespace {

// Each table's name and columns.
constexpr std::array<std::pair<const char*, const char*>, 7> kTables = {
    {{"cluster", "id"},
     {"jobs", "job_id,request_id,output,state,record,ended"},
     {"workers", "worker_id,record"},
     {"events", "job_id,sequence,series,ordinal,body"},
     {"log_lines", "job_id,sequence,body"},
     {"snapshots", "job_id,ordinal,step,body"},
     {"layouts", "job_id,version,body"}}};

// Copies a table a few rows at a time. It keeps the row order, since jobs are listed in that order.
absl::Status Copy(const char* table, const char* columns, Database& from, Database& to) {
  const std::string select = absl::StrCat("SELECT rowid,", columns, " FROM ", table,
                                          " WHERE rowid > ? ORDER BY rowid LIMIT 64");
  std::string insert = absl::StrCat("INSERT INTO ", table, " (", columns, ") VALUES (");
  for (const absl::string_view column : absl::StrSplit(columns, ',')) {
    insert += column == "request_id" ? "nullif(?, '')," : "?,";
  }
  insert.back() = ')';
  DSV_RETURN_IF_ERROR(to.Run(absl::StrCat("DELETE FROM ", table)));
  for (int64_t last = 0;;) {
    DSV_ASSIGN_OR_RETURN(const Database::Rows rows, from.Query(select, {last}));
    if (rows.empty()) return absl::OkStatus();
    for (const std::vector<Database::Cell>& row : rows) {
      last = row[0].integer;
      Database::Values values;
      for (const Database::Cell& cell : std::span(row).subspan(1)) {
        values.push_back(cell.is_integer ? Database::Value(cell.integer) : cell.bytes);
      }
      DSV_RETURN_IF_ERROR(to.Run(insert, values));
    }
  }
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
  for (const auto& [name, columns] : kTables) DSV_RETURN_IF_ERROR(Copy(name, columns, *from, *to));
  DSV_RETURN_IF_ERROR(to->Run("COMMIT"));
  return to->Integer("SELECT count(*) FROM jobs");
}

}  // namespace

absl::StatusOr<int64_t> MoveState(const std::filesystem::path& file, const std::string& url) {
  if (access(file.c_str(), R_OK) != 0) {
    return Invalid(FileError("read", file).message());
  }
  DSV_ASSIGN_OR_RETURN(const int64_t jobs, CopyAll(file, url));
  DSV_RETURN_IF_ERROR(RenameDurably(file, file.string() + ".moved"));
  return jobs;
}

}  // namespace dsv::coordinator
