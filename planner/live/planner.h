// Decides whether a running job should change its layout, which assigns attention's work to ranks
// (training processes). These functions wrap attention/layout/policy.h in protobuf messages.
//
// The functions keep no state. Whatever a later call needs, such as when the layout last changed
// and how slow each rank was, is stored in v1::Layout's `effect` field.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attention/layout/links.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/statistics.pb.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::planner {

// What the coordinator knows about one attempt at a job, that is, one launch of its ranks.
struct PlanRequest {
  // The ranks' start-up report, which gives attention's sizes and the measured kernel times.
  v1::TrainingStarted training;
  // Each rank's host name, in rank order.
  std::vector<std::string> hosts;
  layout::Links links;
  // The latest report of the attention mask and of each head's density (the share of the keys that
  // the head attends to). Without a report, every head is assumed to attend to all keys.
  std::optional<v1::SparsitySnapshot> snapshot;
  // The latest layout that was sent to the ranks, or their initial layout if none was sent.
  v1::Layout current;
  // The layout that `current` replaced, if that is known.
  std::optional<v1::Layout> previous;
  // The metrics of the most recent training steps since the ranks were launched, oldest first.
  std::vector<v1::StepMetrics> recent_steps;
};

struct Decision {
  // The new layout to send to the ranks, or nothing if the job should keep its current layout. The
  // new layout's version is the current version plus one; the caller may set a higher version.
  std::optional<v1::Layout> layout;
  // Why the layout changes or stays, in words for the user.
  std::string reason;
};

// Returns INVALID_ARGUMENT if the request's fields contradict each other or are out of range.
absl::StatusOr<Decision> Plan(const PlanRequest& request);

// Records in `layout.effect` the step times from before and after the switch to `layout`, and
// returns true. Does nothing and returns false if the times are already recorded, or if too few of
// `recent_steps` ran under `layout`. The function is cheap enough to call after every step.
bool RecordMeasuredEffect(const std::vector<v1::StepMetrics>& recent_steps, v1::Layout& layout);

}  // namespace dsv::planner
