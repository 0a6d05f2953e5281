#include "client/console.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <google/protobuf/message.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "common/job/proto_json.h"
#include "common/system/files.h"
#include "common/system/printable.h"

namespace dsv::client {
namespace {

constexpr char kEraseLine[] = "\r\x1b[K";

std::mutex mutex;
std::string shown_status;  // Guarded by mutex.
std::atomic<bool> output_failed = false;

bool StdoutIsTerminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

size_t TerminalWidth() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void WriteAboveStatus(int fd, const std::string& text) {
  const std::lock_guard lock(mutex);
  if (!shown_status.empty()) WriteAll(STDOUT_FILENO, kEraseLine);
  if (!WriteAll(fd, text + "\n") && fd == STDOUT_FILENO && errno != EPIPE) output_failed = true;
  WriteAll(STDOUT_FILENO, shown_status);
}

}  // namespace

void PrintLine(const std::string& line) { WriteAboveStatus(STDOUT_FILENO, Printable(line)); }

void PrintLines(const std::vector<std::string>& lines) {
  for (const std::string& line : lines) PrintLine(line);
}

void PrintJson(const google::protobuf::Message& message) {
  const absl::StatusOr<std::string> json = MessageToJson(message);
  if (!json.ok()) {
    output_failed = true;
    PrintNotice("error: cannot write " + message.GetTypeName() + " as JSON");
    return;
  }
  WriteAboveStatus(STDOUT_FILENO, *json);
}

void PrintNotice(const std::string& text) {
  std::vector<std::string> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  for (std::string& line : lines) line = Printable(line);
  WriteAboveStatus(STDERR_FILENO, absl::StrJoin(lines, "\n  "));
}

void ShowStatus(const std::string& status) {
  if (!StdoutIsTerminal()) return;
  const std::lock_guard lock(mutex);
  if (status.empty() && shown_status.empty()) return;
  // Truncate the line, because a line that wraps cannot be erased.
  shown_status = Printable(status).substr(0, TerminalWidth() - 1);
  WriteAll(STDOUT_FILENO, kEraseLine + shown_status);
}

bool OutputFailed() { return output_failed; }

}  // namespace dsv::client
