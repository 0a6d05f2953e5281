#include "coordinator/store/database.h"

#include <sqlite3.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace dsv::coordinator {
namespace {

constexpr int kBusyTimeoutMilliseconds = 10'000;

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return sqlite3_bind_int64(statement, index, *integer);
  }
  if (const auto* text = std::get_if<std::string>(&value)) {
    return sqlite3_bind_text64(statement, index, text->data(), text->size(), SQLITE_STATIC,
                               SQLITE_UTF8);
  }
  const std::string bytes =
      std::get<const google::protobuf::MessageLite*>(value)->SerializeAsString();
  return sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(), SQLITE_TRANSIENT);
}

}  // namespace

int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

absl::Status Database::Row::Parse(int column, google::protobuf::MessageLite& message) const {
  const void* const bytes = sqlite3_column_blob(statement_, column);
  if (message.ParseFromArray(bytes, sqlite3_column_bytes(statement_, column))) {
    return absl::OkStatus();
  }
  return absl::DataLossError("the database holds a corrupt " + message.GetTypeName());
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::filesystem::path& path) {
  sqlite3* connection = nullptr;
  const int result =
      sqlite3_open_v2(path.c_str(), &connection,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
  std::unique_ptr<Database> database(new Database(connection, path));
  if (result != SQLITE_OK) return database->Error();
  sqlite3_busy_timeout(connection, kBusyTimeoutMilliseconds);
  return database;
}

Database::Database(sqlite3* connection, std::filesystem::path path)
    : connection_(connection), path_(std::move(path)) {}

Database::~Database() {
  for (const auto& [sql, statement] : statements_) sqlite3_finalize(statement);
  sqlite3_close(connection_);
}

absl::Status Database::Run(const std::string& sql, Values values, const RowHandler& handler) {
  sqlite3_stmt*& statement = statements_[sql];
  if (statement == nullptr &&
      sqlite3_prepare_v2(connection_, sql.c_str(), -1, &statement, nullptr) != SQLITE_OK) {
    return Error();
  }
  const absl::Cleanup reset = [statement] {
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
  };
  int index = 0;
  for (const Value& value : values) {
    if (Bind(statement, ++index, value) != SQLITE_OK) return Error();
  }
  int result = SQLITE_OK;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW) {
    if (handler) DSV_RETURN_IF_ERROR(handler(Row(statement)));
  }
  return result == SQLITE_DONE ? absl::OkStatus() : Error();
}

absl::StatusOr<int64_t> Database::Integer(const std::string& sql, Values values) {
  int64_t result = 0;
  DSV_RETURN_IF_ERROR(Run(sql, values, [&](const Row& row) {
    result = row.Integer(0);
    return absl::OkStatus();
  }));
  return result;
}

absl::Status Database::RunScript(const std::string& sql) {
  const int result = sqlite3_exec(connection_, sql.c_str(), nullptr, nullptr, nullptr);
  return result == SQLITE_OK ? absl::OkStatus() : Error();
}

absl::Status Database::Error() const {
  return absl::InternalError(absl::StrCat(path_.string(), ": ", sqlite3_errmsg(connection_)));
}

}  // namespace dsv::coordinator
