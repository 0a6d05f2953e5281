// Decides whether a running job should change its layout, which assigns attention's work to ranks
// (training processes). This wraps attention/layout/policy.h in the service's protobuf messages.
//
// These functions keep no state. Whatever a later call needs, such as when the layout last changed
// and how slow each rank was, is stored in the layout message's `effect` field.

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
  // The ranks' start-up report. The planner reads attention's sizes and kernel timings from it.
  v1::TrainingStarted training;
  // Each rank's host name, in rank order.
  std::vector<std::string> hosts;
  layout::Links links;
  // The latest report of the attention mask and of each head's density (the share of the keys that
  // it attends to). If it is absent, all heads are assumed to be dense.
  std::optional<v1::SparsitySnapshot> snapshot;
  // The latest layout that was sent to the ranks, or their initial layout if none was sent.
  v1::Layout current;
  // The layout that `current` replaced, if that is known.
  std::optional<v1::Layout> previous;
  // The metrics of this attempt's most recent steps, oldest first.
  std::vector<v1::StepMetrics> recent_steps;
};

struct Decision {
  // The new layout to send to the ranks, or nothing if the job should keep its current layout. Its
  // version is the current version plus one, and the caller may raise it further.
  std::optional<v1::Layout> layout;
  // Why the layout changes or stays, in words for the user.
  std::string reason;
};

// Returns INVALID_ARGUMENT if the request's fields contradict each other or are out of range.
absl::StatusOr<Decision> Plan(const PlanRequest& request);

// Records in `layout.effect` the step times from before and after the switch to `layout`. It does
// so once, when enough of `recent_steps` have run under `layout`, and returns true only then. It is
// cheap enough to call after every step.
bool RecordMeasuredEffect(const std::vector<v1::StepMetrics>& recent_steps, v1::Layout& layout);

}  // namespace dsv::planner
