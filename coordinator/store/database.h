#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace dsv::coordinator {

// One connection to SQLite, for one thread at a time. Values reach it only as bound parameters.
class Database {
 public:
  // A message is stored as its bytes.
  using Value = std::variant<int64_t, std::string, const google::protobuf::MessageLite*>;
  using Values = std::initializer_list<Value>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    // DATA_LOSS if the column does not hold such a message.
    absl::Status Parse(int column, google::protobuf::MessageLite& message) const;

   private:
    sqlite3_stmt* statement_;
  };
  using RowHandler = std::function<absl::Status(const Row&)>;

  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::filesystem::path& path);
  ~Database();

  // Runs one statement, which is prepared once and kept.
  absl::Status Run(const std::string& sql, Values values = {}, const RowHandler& handler = {});
  // The first column of the last row; 0 if there is none.
  absl::StatusOr<int64_t> Integer(const std::string& sql, Values values = {});
  // Runs any number of statements.
  absl::Status RunScript(const std::string& sql);

 private:
  Database(sqlite3* connection, std::filesystem::path path);
  absl::Status Error() const;

  sqlite3* connection_;
  std::filesystem::path path_;
  std::map<std::string, sqlite3_stmt*> statements_;
};

}  // namespace dsv::coordinator
