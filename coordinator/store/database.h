#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {

// One connection to SQLite or PostgreSQL, for one thread at a time. Statements must be valid in
// both, and values are passed only as bound `?` parameters.
class Database {
 public:
  // A message is stored as its bytes.
  using Value = std::variant<int64_t, std::string, const google::protobuf::MessageLite*>;
  using Values = std::vector<Value>;

  // One column of one row. A null reads as 0 and as empty bytes.
  struct Cell {
    bool is_integer = false;
    int64_t integer = 0;
    std::string bytes;
  };
  using Rows = std::vector<std::vector<Cell>>;

  virtual ~Database() = default;

  // Runs one statement. The prepared statement is cached.
  virtual absl::StatusOr<Rows> Query(const std::string& sql, const Values& values) = 0;
  absl::Status Run(const std::string& sql, const Values& values = {}) {
    return Query(sql, values).status();
  }
  // Returns the first column of the first row, or 0 if there is none.
  absl::StatusOr<int64_t> Integer(const std::string& sql, const Values& values = {}) {
    DSV_ASSIGN_OR_RETURN(const Rows rows, Query(sql, values));
    return rows.empty() ? 0 : rows[0][0].integer;
  }
  // Runs any number of statements.
  virtual absl::Status RunScript(const std::string& sql) = 0;
};

// Parses the first column of each row as a message. DATA_LOSS if one is corrupt.
template <typename Message>
absl::StatusOr<std::vector<Message>> ParseRows(const absl::StatusOr<Database::Rows>& rows) {
  DSV_RETURN_IF_ERROR(rows.status());
  std::vector<Message> messages;
  for (const std::vector<Database::Cell>& row : *rows) {
    if (messages.emplace_back().ParseFromString(row[0].bytes)) continue;
    return absl::DataLossError("the database holds a corrupt " + messages.back().GetTypeName());
  }
  return messages;
}

// Only the owner may read the file. On a network file system, no other process can open it while
// this connection is open.
absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::filesystem::path& path);

// `url` is in libpq's format, and no error quotes it. The server lists the connection as `name`.
// This and any later call return UNAVAILABLE if the server cannot be reached.
absl::StatusOr<std::unique_ptr<Database>> OpenPostgres(const std::string& url,
                                                       const std::string& name);

// Whether a PostgreSQL URL or connection string contains a password.
bool HoldsPassword(const std::string& url);

}  // namespace dsv::coordinator
