#include "coordinator/store/database.h"

#include "common/system/status_macros.h"

namespace dsv::coordinator {

absl::Status Database::Row::Parse(int column, google::protobuf::MessageLite& message) const {
  if (message.ParseFromString(Bytes(column))) return absl::OkStatus();
  return absl::DataLossError("the database holds a corrupt " + message.GetTypeName());
}

absl::StatusOr<int64_t> Database::Integer(const std::string& sql, const Values& values) {
  int64_t result = 0;
  DSV_RETURN_IF_ERROR(Run(sql, values, [&](const Row& row) {
    result = row.Integer(0);
    return absl::OkStatus();
  }));
  return result;
}

}  // namespace dsv::coordinator
