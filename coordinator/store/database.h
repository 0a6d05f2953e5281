#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv::coordinator {

// One connection to SQLite or PostgreSQL, for one thread at a time. Statements are in the SQL that
// both speak, and values reach them only as the bound parameters `?`.
class Database {
 public:
  // A message is stored as its bytes.
  using Value = std::variant<int64_t, std::string, const google::protobuf::MessageLite*>;
  using Values = std::vector<Value>;

  class Row {
   public:
    virtual ~Row() = default;
    virtual int64_t Integer(int column) const = 0;  // 0 for null.
    virtual std::string Bytes(int column) const = 0;
    // DATA_LOSS if the column does not hold such a message.
    absl::Status Parse(int column, google::protobuf::MessageLite& message) const;
  };
  using RowHandler = std::function<absl::Status(const Row&)>;

  virtual ~Database() = default;

  // Runs one statement, which is prepared once and kept.
  virtual absl::Status Run(const std::string& sql, const Values& values,
                           const RowHandler& handler) = 0;
  absl::Status Run(const std::string& sql, const Values& values = {}) {
    return Run(sql, values, {});
  }
  // The first column of the last row; 0 if there is none.
  absl::StatusOr<int64_t> Integer(const std::string& sql, const Values& values = {});
  // Runs any number of statements.
  virtual absl::Status RunScript(const std::string& sql) = 0;
};

// Only the owner may read the file. On a network file system, no other process can open the file
// meanwhile.
absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::filesystem::path& path);

// `url` is as libpq takes it, and no error quotes it. The server lists the connection as `name`.
// UNAVAILABLE if the server cannot be reached, now or in any later call.
absl::StatusOr<std::unique_ptr<Database>> OpenPostgres(const std::string& url,
                                                       const std::string& name);

// Whether a PostgreSQL URL or connection string contains a password.
bool HoldsPassword(const std::string& url);

}  // namespace dsv::coordinator
