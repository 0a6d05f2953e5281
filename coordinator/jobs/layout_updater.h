#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/jobs/job_context.h"

namespace dsv::coordinator {

// Keeps one attempt's layout suited to what it measures: it asks the planner at the right moments,
// one question at a time, and pushes the layouts that come back.
class LayoutUpdater {
 public:
  // Picks up the stored layout and statistics if the attempt was already training.
  LayoutUpdater(JobRecord& record, JobContext& context);

  void RecordStep(const v1::StepMetrics& step);
  void RecordSnapshot(const v1::SparsitySnapshot& snapshot);
  void RecordDecision(absl::StatusOr<planner::Decision> decision);

  // Pushes the layout again if no step has used it yet, since it may have been lost with a stream.
  void PushIfUnused();

  const std::vector<v1::StepMetrics>& recent_steps() const { return recent_steps_; }
  const std::optional<v1::SparsitySnapshot>& snapshot() const { return snapshot_; }

 private:
  void AskPlanner();
  void SetLayout(v1::Layout layout);
  v1::Layout WholeLayout() const;
  // While the recent steps hold some of each, so that the two can be compared.
  std::optional<v1::Layout> PreviousLayout() const;

  JobRecord& record_;
  JobContext& context_;
  v1::Layout layout_;          // Without its blocks.
  std::string layout_blocks_;  // Serialized, in which form they take far less memory.
  std::optional<v1::SparsitySnapshot> snapshot_;
  std::vector<v1::StepMetrics> recent_steps_;
  int steps_since_plan_ = 0;
  bool planning_ = false;
  bool ask_again_ = false;
  bool warned_ = false;
};

}  // namespace dsv::coordinator
