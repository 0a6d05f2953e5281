#include <sqlite3.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "coordinator/store/database.h"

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

bool IsOnNetwork(const std::filesystem::path& folder) {
  // NFS, Lustre, GPFS, BeeGFS, CephFS, CIFS, SMB2, 9p, PanFS, Weka, and anything through FUSE.
  constexpr std::array<uint32_t, 11> kTypes = {0x6969,     0x0bd00bd0, 0x47504653, 0x19830326,
                                               0x00c36400, 0xff534d42, 0xfe534d42, 0x01021997,
                                               0xaad7aaea, 0x18031977, 0x65735546};
  struct statfs found{};
  return statfs(folder.empty() ? "." : folder.c_str(), &found) == 0 &&
         std::ranges::count(kTypes, static_cast<uint32_t>(found.f_type)) > 0;
}

Database::Cell ReadCell(sqlite3_stmt* statement, int column) {
  if (sqlite3_column_type(statement, column) == SQLITE_INTEGER) {
    return {.is_integer = true, .integer = sqlite3_column_int64(statement, column)};
  }
  const auto* const bytes = static_cast<const char*>(sqlite3_column_blob(statement, column));
  if (bytes == nullptr) return {};
  return {.bytes = std::string(bytes, sqlite3_column_bytes(statement, column))};
}

class Sqlite final : public Database {
 public:
  Sqlite(sqlite3* connection, std::filesystem::path path)
      : connection_(connection), path_(std::move(path)) {}

  ~Sqlite() override {
    for (const auto& [sql, statement] : statements_) sqlite3_finalize(statement);
    sqlite3_close(connection_);
  }

  absl::StatusOr<Rows> Query(const std::string& sql, const Values& values) override {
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
    Rows rows;
    int result = SQLITE_OK;
    while ((result = sqlite3_step(statement)) == SQLITE_ROW) {
      std::vector<Cell>& row = rows.emplace_back(sqlite3_column_count(statement));
      for (int column = 0; Cell & cell : row) cell = ReadCell(statement, column++);
    }
    if (result != SQLITE_DONE) return Error();
    return rows;
  }

  absl::Status RunScript(const std::string& sql) override {
    const int result = sqlite3_exec(connection_, sql.c_str(), nullptr, nullptr, nullptr);
    return result == SQLITE_OK ? absl::OkStatus() : Error();
  }

  absl::Status Error() const {
    return absl::InternalError(absl::StrCat(path_.string(), ": ", sqlite3_errmsg(connection_)));
  }

 private:
  sqlite3* connection_;
  std::filesystem::path path_;
  std::map<std::string, sqlite3_stmt*> statements_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::filesystem::path& path) {
  // The write-ahead log's index is otherwise a file mapped as shared memory, which a network file
  // system cannot keep coherent. This VFS takes one lock, and keeps the index on the heap.
  const char* const vfs = IsOnNetwork(path.parent_path()) ? "unix-excl" : nullptr;
  // Create the file as private first, because SQLite gives its journals the same mode. We use mknod
  // since closing a descriptor would release the locks of this process's other connections.
  constexpr mode_t kOwnerOnly = 0600;
  mknod(path.c_str(), S_IFREG | kOwnerOnly, 0);
  sqlite3* connection = nullptr;
  const int result =
      sqlite3_open_v2(path.c_str(), &connection,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, vfs);
  auto database = std::make_unique<Sqlite>(connection, path);
  if (result != SQLITE_OK) return database->Error();
  for (const char* suffix : {"", "-wal", "-shm"})
    chmod((path.string() + suffix).c_str(), kOwnerOnly);
  sqlite3_busy_timeout(connection, kBusyTimeoutMilliseconds);
  return database;
}

}  // namespace dsv::coordinator
