// An attempt's steps, kept by rank 0 beside its checkpoints. They are on disk before a checkpoint
// that includes them is, so the run's history can be rebuilt whatever became of the coordinator.

#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv {

class StepJournal {
 public:
  explicit StepJournal(const std::filesystem::path& attempt_folder);

  // Only remembers it, so that a step never waits for storage.
  void Add(const v1::StepMetrics& step);
  // Makes the steps so far durable. It may be called again after an error.
  absl::Status Flush();

 private:
  std::filesystem::path file_;
  std::string unwritten_;
  int64_t written_bytes_ = 0;
};

// Visits the steps in order, up to any torn end. An attempt without a journal has none.
absl::Status ReadStepJournal(const std::filesystem::path& attempt_folder,
                             const std::function<void(const v1::StepMetrics&)>& visit);

}  // namespace dsv
