// Between the service's messages and attention/layout, which knows none of them.

#pragma once

#include <vector>

#include "absl/status/status.h"
#include "attention/layout/cost_model.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/parallel_spec.pb.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::planner {

// What a layout must cover. `ranks` is the size of one context-parallel group.
struct LayoutShape {
  int blocks = 0;
  int heads = 0;
  int ranks = 0;
};

// Version 0, which a job starts on: all-gather if that is pinned, and otherwise Ulysses.
v1::Layout InitialLayout(v1::LayoutPolicy policy, const LayoutShape& shape);

// INVALID_ARGUMENT, naming what is at fault. Whether the version is stale is for the caller to
// judge.
absl::Status ValidateLayout(const v1::Layout& message, const LayoutShape& shape);

layout::Layout FromProto(const v1::Layout& message);
std::vector<layout::BlockLoad> FromProto(const v1::SparsitySnapshot& snapshot);
layout::Costs FromProto(const v1::Calibration& calibration);
layout::Links FromProto(const v1::LinkSpeeds& links);
v1::LinkSpeeds ToProto(const layout::Links& links);

// These leave the reason, the device's name and `dense_above` empty.
v1::BlockLayout ToProto(const layout::BlockLayout& items);
v1::Calibration ToProto(const layout::Costs& costs);

// Adds up the blocks of a step that runs `passes` times through the model.
v1::LayoutCost StepCost(const std::vector<layout::BlockCost>& blocks, double passes);

}  // namespace dsv::planner
