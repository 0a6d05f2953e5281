#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "absl/status/status.h"
#include "common/files.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::coordinator {

// A run's metrics.jsonl: one line for each step, in order, however often the step was taken. A line
// holds the fields of StepMetrics as plain JSON, with null for a number that is not finite.
class MetricsFile {
 public:
  explicit MetricsFile(std::filesystem::path path) : path_(std::move(path)) {}

  // Drops the lines of steps after `step`, and a line that a crash left unfinished.
  absl::Status RewindTo(int64_t step);

  // Rewinds first, if the file already holds this step.
  absl::Status Append(const v1::StepMetrics& step);

  absl::Status Sync() const;

 private:
  std::filesystem::path path_;
  UniqueFd file_;
  std::optional<int64_t> last_step_;  // The file ends cleanly, and at or before this step.
};

}  // namespace dsv::coordinator
