#include "worker/daemon/ranks/log_splitter.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/system/printable.h"

namespace dsv::daemon {

std::vector<std::string> LogSplitter::Feed(std::string_view bytes, absl::Time now) {
  const double earned = kLinesPerSecond * absl::ToDoubleSeconds(now - refilled_at_);
  allowance_ = std::min<double>(allowance_ + std::max(earned, 0.0), kBurstLines);
  refilled_at_ = now;

  std::vector<std::string> lines;
  for (const char byte : bytes) {
    // As on a terminal, text after a carriage return replaces the line. Progress bars rely on it.
    if (std::exchange(returned_, byte == '\r') && byte != '\n' && byte != '\r') {
      partial_.clear();
      cut_ = false;
    }
    if (byte == '\r') continue;
    if (byte == '\n') {
      EndLine(lines);
    } else if (partial_.size() < kMaxLineBytes) {
      partial_ += byte;
    } else {
      cut_ = true;
    }
  }
  return lines;
}

std::vector<std::string> LogSplitter::Finish() {
  std::vector<std::string> lines;
  if (!partial_.empty()) EndLine(lines);
  ReportDropped(lines);
  return lines;
}

void LogSplitter::EndLine(std::vector<std::string>& lines) {
  std::string line = Printable(partial_) + (cut_ ? " [cut]" : "");
  partial_.clear();
  cut_ = false;
  if (!line.empty()) last_line_ = line;
  if (allowance_ < 1) {
    ++dropped_;
    return;
  }
  --allowance_;
  ReportDropped(lines);
  lines.push_back(std::move(line));
}

void LogSplitter::ReportDropped(std::vector<std::string>& lines) {
  if (dropped_ == 0) return;
  lines.push_back(absl::StrCat("[", dropped_, " lines dropped: a rank may print ", kLinesPerSecond,
                               " a second]"));
  dropped_ = 0;
}

}  // namespace dsv::daemon
