#pragma once

#include <string>
#include <vector>

namespace google::protobuf {
class Message;
}

// Everything that dsv prints goes through here, so that escape codes in a job's name or log never
// reach the terminal. All functions are thread-safe.
namespace dsv::client {

// Prints one line on stdout.
void PrintLine(const std::string& line);
void PrintLines(const std::vector<std::string>& lines);

// Prints one line on stdout, in protobuf's JSON mapping with the field names of the .proto files.
void PrintJson(const google::protobuf::Message& message);

// Prints on stderr. Later lines of `text` are indented, so that they do not look like new notices.
void PrintNotice(const std::string& text);

// If stdout is a terminal, keeps `status` on its last line, below all else that is printed.
// An empty status removes the line.
void ShowStatus(const std::string& status);

// Whether any write to stdout has failed, for example because the disk was full.
bool OutputFailed();

}  // namespace dsv::client
