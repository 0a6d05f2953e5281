#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "coordinator/run_folder/metrics_file.h"
#include "coordinator/run_folder/tensorboard_file.h"

namespace dsv::coordinator {

// What the coordinator writes in a job's output: metrics.jsonl, tensorboard/, and `checkpoint`, a
// link to the newest adopted checkpoint. All else there is under attempts/, and is the ranks'.
class RunFolder {
 public:
  explicit RunFolder(const std::filesystem::path& folder);

  // Training goes on from `step`, so later steps no longer count.
  absl::Status RewindTo(int64_t step) { return metrics_.RewindTo(step); }
  absl::Status AddStep(const v1::StepMetrics& step, absl::Time now);
  // Also makes the steps so far durable.
  absl::Status LinkCheckpoint(const std::filesystem::path& checkpoint);

 private:
  std::filesystem::path folder_;
  MetricsFile metrics_;
  TensorBoardFile tensorboard_;
};

// What earlier jobs left in an output folder.
struct EarlierRun {
  bool has_steps = false;
  int last_attempt = 0;
};
EarlierRun InspectRunFolder(const std::filesystem::path& folder);

}  // namespace dsv::coordinator
