#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "coordinator/run_folder/metrics_file.h"
#include "coordinator/run_folder/tensorboard_file.h"

namespace dsv::coordinator {

// A run's steps, in metrics.jsonl and for TensorBoard. It never leaves a gap that the attempts'
// journals can fill, and every call may be repeated.
class History {
 public:
  explicit History(std::filesystem::path run);

  // A new attempt's steps follow `step`.
  void ResumeFrom(int64_t step);
  // Moves later steps to the file `aside`.
  absl::Status SetAsideAfter(int64_t step, const std::filesystem::path& aside) const {
    return metrics_.RewindTo(step, aside);
  }

  // Only remembers it, for the next Add to write.
  void Defer(const v1::StepMetrics& step) { waiting_[step.step()] = step; }
  // A step that comes after a gap is kept back until Complete.
  absl::Status Add(const v1::StepMetrics& step, absl::Time time);

  // Makes the steps up to `step` durable, taking any that it lacks from the journals of the
  // attempts up to `attempt`.
  absl::Status Complete(int64_t step, int attempt);

 private:
  // Writes the waiting steps up to `through`, and those that follow without a gap.
  absl::Status WriteWaiting(int64_t through, absl::Time time);

  std::filesystem::path run_;
  MetricsFile metrics_;
  std::optional<TensorBoardFile> tensorboard_;
  std::map<int64_t, v1::StepMetrics> waiting_;
  int64_t settled_step_ = 0;  // No step up to this one is still to come.
};

}  // namespace dsv::coordinator
