#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

namespace dsv::daemon {

// Splits a rank's output into printable lines, and limits their length and rate.
class LogSplitter {
 public:
  static constexpr size_t kMaxLineBytes = 4096;
  static constexpr int kBurstLines = 2000;
  static constexpr int kLinesPerSecond = 100;

  // Returns the lines that `bytes` completes. If lines were dropped, an extra line says so.
  std::vector<std::string> Feed(std::string_view bytes, absl::Time now);

  // Returns the remaining output. Call this once the rank has exited.
  std::vector<std::string> Finish();

  // The last line that was not empty, even if it was dropped.
  const std::string& last_line() const { return last_line_; }

 private:
  void EndLine(std::vector<std::string>& lines);
  void ReportDropped(std::vector<std::string>& lines);

  std::string partial_;
  bool cut_ = false;
  bool returned_ = false;  // The last byte was a carriage return.
  std::string last_line_;
  double allowance_ = kBurstLines;
  absl::Time refilled_at_;
  int64_t dropped_ = 0;
};

}  // namespace dsv::daemon
