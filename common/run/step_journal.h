// A journal of step metrics, which rank 0 keeps beside its checkpoints. A step is on disk before
// any checkpoint that includes it, so the run's history survives the coordinator's death.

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

  // Buffers the step in memory, so that training never waits for storage.
  void Add(const v1::StepMetrics& step);
  // Makes the steps so far durable. It may be called again after an error.
  absl::Status Flush();

 private:
  std::filesystem::path file_;
  std::string unwritten_;
  int64_t written_bytes_ = 0;
};

// Visits the steps in order, ignoring a partly written last one. A missing journal has no steps.
absl::Status ReadStepJournal(const std::filesystem::path& attempt_folder,
                             const std::function<void(const v1::StepMetrics&)>& visit);

}  // namespace dsv
