#include <endian.h>
#include <libpq-fe.h>

#include <array>
#include <cstring>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/system/status_macros.h"
#include "coordinator/store/database.h"

namespace dsv::coordinator {
namespace {

constexpr Oid kBytea = 17;
constexpr Oid kBigint = 20;
constexpr int kBinary = 1;

using Result = std::unique_ptr<PGresult, decltype(&PQclear)>;

std::string NumberParameters(const std::string& sql) {
  std::string numbered;
  int count = 0;
  for (const char letter : sql) {
    numbered += letter == '?' ? absl::StrCat("$", ++count) : std::string(1, letter);
  }
  return numbered;
}

std::string Encode(const Database::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    const uint64_t big_endian = htobe64(*integer);
    return {reinterpret_cast<const char*>(&big_endian), sizeof(big_endian)};
  }
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  return std::get<const google::protobuf::MessageLite*>(value)->SerializeAsString();
}

// Every integer column is a BIGINT, and every other a BYTEA, since TEXT refuses some bytes.
Database::Cell ReadCell(const PGresult* result, int row, int column) {
  const char* const data = PQgetvalue(result, row, column);
  if (PQftype(result, column) != kBigint || PQgetisnull(result, row, column) != 0) {
    return {.bytes = std::string(data, PQgetlength(result, row, column))};
  }
  uint64_t big_endian = 0;
  std::memcpy(&big_endian, data, sizeof(big_endian));
  return {.is_integer = true, .integer = static_cast<int64_t>(be64toh(big_endian))};
}

class Postgres final : public Database {
 public:
  explicit Postgres(PGconn* connection) : connection_(connection) {}
  ~Postgres() override { PQfinish(connection_); }

  absl::StatusOr<Rows> Query(const std::string& sql, const Values& values) override {
    std::vector<std::string> encoded;
    encoded.reserve(values.size());
    std::vector<Oid> types;
    std::vector<const char*> data;
    std::vector<int> lengths;
    for (const Value& value : values) {
      types.push_back(std::holds_alternative<int64_t>(value) ? kBigint : kBytea);
      data.push_back(encoded.emplace_back(Encode(value)).data());
      lengths.push_back(static_cast<int>(encoded.back().size()));
    }
    const int count = static_cast<int>(values.size());
    std::string& name = statements_[sql];
    if (name.empty()) {
      const std::string chosen = absl::StrCat("s", ++prepared_);
      DSV_RETURN_IF_ERROR(Check({PQprepare(connection_, chosen.c_str(),
                                           NumberParameters(sql).c_str(), count, types.data()),
                                 PQclear}));
      name = chosen;
    }
    const std::vector<int> formats(count, kBinary);
    const Result result(PQexecPrepared(connection_, name.c_str(), count, data.data(),
                                       lengths.data(), formats.data(), kBinary),
                        PQclear);
    DSV_RETURN_IF_ERROR(Check(result));
    Rows rows(PQntuples(result.get()), std::vector<Cell>(PQnfields(result.get())));
    for (int row = 0; row < std::ssize(rows); ++row) {
      for (int column = 0; Cell & cell : rows[row]) cell = ReadCell(result.get(), row, column++);
    }
    return rows;
  }

  absl::Status RunScript(const std::string& sql) override {
    return Check({PQexec(connection_, sql.c_str()), PQclear});
  }

  absl::Status Error() const {
    const bool connected = PQstatus(connection_) == CONNECTION_OK;
    return {connected ? absl::StatusCode::kInternal : absl::StatusCode::kUnavailable,
            absl::StrCat("PostgreSQL: ", absl::StripAsciiWhitespace(PQerrorMessage(connection_)))};
  }

 private:
  absl::Status Check(const Result& result) const {
    const ExecStatusType status = PQresultStatus(result.get());
    return status == PGRES_COMMAND_OK || status == PGRES_TUPLES_OK ? absl::OkStatus() : Error();
  }

  PGconn* connection_;
  std::map<std::string, std::string> statements_;  // SQL text -> prepared statement's name.
  int prepared_ = 0;
};

}  // namespace

bool HoldsPassword(const std::string& url) {
  PQconninfoOption* const options = PQconninfoParse(url.c_str(), nullptr);
  bool found = false;
  for (const PQconninfoOption* option = options; option && option->keyword; ++option) {
    // libpq marks the options that must not be shown with a star.
    found |= option->val != nullptr && *option->val != '\0' && *option->dispchar == '*';
  }
  PQconninfoFree(options);
  return found;
}

absl::StatusOr<std::unique_ptr<Database>> OpenPostgres(const std::string& url,
                                                       const std::string& name) {
  // Parse the URL first, since libpq's own error message would quote the password.
  PQconninfoOption* const parsed = PQconninfoParse(url.c_str(), nullptr);
  if (parsed == nullptr) {
    return Invalid(
        "--database cannot be read; allowed: a URL such as postgresql://USER@HOST/DATABASE");
  }
  PQconninfoFree(parsed);
  // The URL overrides the options before it. Without the timeouts, a call to a server that has
  // vanished would block for hours.
  const std::array<const char*, 8> keys = {
      "connect_timeout",      "tcp_user_timeout", "keepalives_idle",  "keepalives_interval",
      "target_session_attrs", "dbname",           "application_name", nullptr};
  const std::array<const char*, 8> values = {"5",          "10000",     "5",          "1",
                                             "read-write", url.c_str(), name.c_str(), nullptr};
  PGconn* const connection = PQconnectdbParams(keys.data(), values.data(), /*expand_dbname=*/1);
  auto database = std::make_unique<Postgres>(connection);
  if (PQstatus(connection) != CONNECTION_OK) return database->Error();
  DSV_RETURN_IF_ERROR(database->RunScript("SET client_min_messages = error"));
  return database;
}

}  // namespace dsv::coordinator
