#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "coordinator/run_folder/metrics_file.h"
#include "coordinator/run_folder/tensorboard_file.h"

namespace dsv::coordinator {

// Writes a run's step metrics to metrics.jsonl and TensorBoard. It fills gaps from the journals
// that rank 0 keeps in each attempt (one launch of the job). Every call is safe to repeat.
class History {
 public:
  explicit History(std::filesystem::path run);

  // A new attempt's steps follow `step`.
  void ResumeFrom(int64_t step);
  // Moves later steps to the file `aside`.
  absl::Status SetAsideAfter(int64_t step, const std::filesystem::path& aside) const {
    return metrics_.RewindTo(step, aside);
  }

  // Buffers the step, for the next Add to write.
  void Defer(const v1::StepMetrics& step) { waiting_[step.step()] = step; }
  // A step that comes after a gap is buffered until Complete is called.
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
  int64_t settled_step_ = 0;  // All steps up to this one are final.
};

}  // namespace dsv::coordinator
