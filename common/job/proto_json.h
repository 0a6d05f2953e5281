#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace dsv {

struct JsonStyle {
  bool zeros = true;  // Whether to write the fields that are zero.
  bool indented = false;
};

// Writes a message as JSON, with the .proto file's names. By default that is one line.
absl::StatusOr<std::string> MessageToJson(const google::protobuf::Message& message,
                                          JsonStyle style = {});

// Parses stored JSON into `message`. It skips fields that it does not know, since a later release
// may have written them.
absl::Status JsonToMessage(const std::string& json, google::protobuf::Message& message);

}  // namespace dsv
