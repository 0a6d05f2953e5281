#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/jobs/job_context.h"

namespace dsv::coordinator {

// Adapts a running job's layout (how attention is split between ranks) to its ranks' reports. It
// asks the planner when a decision is due, one request at a time, and sends the ranks the result.
class LayoutUpdater {
 public:
  // Restores the stored layout and statistics if the job was already training.
  LayoutUpdater(JobRecord& record, JobContext& context);

  void RecordStep(const v1::StepMetrics& step);
  void RecordSnapshot(const v1::SparsitySnapshot& snapshot);
  void RecordDecision(absl::StatusOr<planner::Decision> decision);

  // Pushes the layout again if no step has used it yet, because it may have been lost when a
  // worker's stream broke.
  void PushIfUnused();

  const std::vector<v1::StepMetrics>& recent_steps() const { return recent_steps_; }
  const std::optional<v1::SparsitySnapshot>& snapshot() const { return snapshot_; }

 private:
  void AskPlanner();
  void SetLayout(v1::Layout layout);
  v1::Layout WholeLayout() const;
  // Returns the previous layout, as long as the recent steps include some under each of the two
  // layouts, so that they can be compared.
  std::optional<v1::Layout> PreviousLayout() const;

  JobRecord& record_;
  JobContext& context_;
  // The last layout that was pushed, without its blocks. Its version is 0 if none was.
  v1::Layout layout_;
  // That layout's blocks, serialized to save memory.
  std::string layout_blocks_;
  std::optional<v1::SparsitySnapshot> snapshot_;
  std::vector<v1::StepMetrics> recent_steps_;
  int steps_since_plan_ = 0;
  bool planning_ = false;
  bool ask_again_ = false;
  bool warned_ = false;
};

}  // namespace dsv::coordinator
