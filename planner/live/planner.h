// Decides when a running job should change its layout, and to what.
//
// Everything here is a pure function. What the planner must remember between calls (when it last
// changed the layout, and how slow it found each rank) travels in the layout's `effect`.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attention/layout/links.h"
#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/statistics.pb.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::planner {

// The planner reads no more than this many recent steps.
inline constexpr int kRecentSteps = 32;

// Plan after each snapshot, and after this many steps without one, since ranks can slow down.
inline constexpr int kReplanEverySteps = 8;

// Where one rank runs.
struct RankPlacement {
  // Ranks with equal names share a node's fast links.
  std::string node;
  // What the rank may use; 0 sets no limit.
  int64_t memory_bytes = 0;
};

// One attempt at a job, as the coordinator sees it.
struct PlanRequest {
  // With defaults filled in and the device chosen.
  v1::JobSpec spec;
  // The model's sizes and the calibration.
  v1::TrainingStarted training;
  // Every rank of the attempt, in order.
  std::vector<RankPlacement> ranks;
  layout::Links links;  // As measured, where they were.
  // The newest. Without one, every head is taken to run dense.
  std::optional<v1::SparsitySnapshot> snapshot;
  // The newest layout pushed to this attempt, or InitialLayout.
  v1::Layout current;
  // The one that it replaced, if that is known.
  std::optional<v1::Layout> previous;
  // This attempt's newest steps, oldest first.
  std::vector<v1::StepMetrics> recent_steps;
};

struct Decision {
  // The layout to push, with its reasons and predicted effect. Its version is one above the
  // current one's; the caller may raise it. Absent: keep the current one.
  std::optional<v1::Layout> layout;
  // Why, either way, for people.
  std::string reason;
};

// Takes the current layout back if steps measured slower under it than under the previous one.
// Otherwise it keeps the current layout if the policy pins it, if a group has one rank, if the last
// change is too recent, or if the predicted gain is too small. INVALID_ARGUMENT if the request's
// parts do not fit each other or hold impossible values.
absl::StatusOr<Decision> Plan(const PlanRequest& request);

// Sets a planned layout's `effect.measured_after` once enough of `recent_steps` have run under it.
// Returns true on the one call that does so. Cheap enough to call after every step.
bool RecordMeasuredEffect(const std::vector<v1::StepMetrics>& recent_steps, v1::Layout& layout);

}  // namespace dsv::planner
