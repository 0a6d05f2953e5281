#include "common/job/proto_json.h"

#include <google/protobuf/util/json_util.h>

namespace dsv {

absl::StatusOr<std::string> MessageToJson(const google::protobuf::Message& message,
                                          JsonStyle style) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = style.zeros;
  options.add_whitespace = style.indented;
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (!status.ok()) return absl::InternalError(status.ToString());
  return json;
}

absl::Status JsonToMessage(const std::string& json, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &message, options);
  return status.ok() ? absl::OkStatus() : absl::DataLossError(status.message().ToString());
}

}  // namespace dsv
