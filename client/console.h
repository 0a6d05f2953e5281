#pragma once

#include <string>
#include <vector>

namespace google::protobuf {
class Message;
}

// What dsv prints goes through here, so that no job's name or log can steer a terminal.
// Thread-safe.
namespace dsv::client {

// One line on stdout.
void PrintLine(const std::string& line);
void PrintLines(const std::vector<std::string>& lines);

// One line on stdout: the protobuf JSON mapping, with the field names of the .proto files.
void PrintJson(const google::protobuf::Message& message);

// On stderr. Further lines of `text` are indented, so that they cannot pass for notices.
void PrintNotice(const std::string& text);

// If stdout is a terminal, keeps `status` on its last line, below all else that is printed.
// An empty status removes the line.
void ShowStatus(const std::string& status);

// Whether stdout has lost anything, to a full disk for instance.
bool OutputFailed();

}  // namespace dsv::client
