#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "absl/status/statusor.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::coordinator {

// A run's metrics.jsonl: one line for each step, in order. A line holds the fields of StepMetrics
// as plain JSON, with null for a number that is not finite. Each call opens the file anew, so it
// never writes to a deleted file or a replaced mount.
class MetricsFile {
 public:
  explicit MetricsFile(std::filesystem::path path) : path_(std::move(path)) {}

  struct End {
    int64_t step = 0;  // The last line's step.
    int64_t bytes = 0;
  };
  // Also removes a line that a crash left unfinished.
  absl::StatusOr<End> FindEnd() const;

  // Writes at `end`, or returns ABORTED if the file no longer ends there. A leader that froze here,
  // and wakes after its successor has written the same lines, therefore writes no duplicates.
  absl::Status Append(std::span<const v1::StepMetrics> steps, const End& end) const;

  // Moves the lines of steps after `step`, if there are any, to the new file `aside`.
  absl::Status RewindTo(int64_t step, const std::filesystem::path& aside) const;

  absl::Status Sync() const;

 private:
  std::filesystem::path path_;
};

}  // namespace dsv::coordinator
