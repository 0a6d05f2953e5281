// Converts between the service's protobuf messages and the types in attention/layout/. A layout
// says which rank (training process) computes which part of each block's self-attention.

#pragma once

#include <vector>

#include "absl/status/status.h"
#include "attention/layout/policy.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/parallel_spec.pb.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::planner {

// The sizes that a layout must match. `ranks` is the size of one context-parallel group.
struct LayoutShape {
  int blocks = 0;
  int heads = 0;
  int ranks = 0;
};

// Returns the layout that a job starts with, whose version is 0. Each rank gets an equal share of
// the heads, as in Ulysses. If `policy` asks for all-gather, it gets an equal share of every head's
// queries instead.
v1::Layout InitialLayout(v1::LayoutPolicy policy, const LayoutShape& shape);

// Returns INVALID_ARGUMENT, with the reason, if the layout is invalid for `shape`. It does not
// check the layout's version.
absl::Status ValidateLayout(const v1::Layout& message, const LayoutShape& shape);

layout::Layout FromProto(const v1::Layout& message);
layout::HeadLoads FromProto(const v1::SparsitySnapshot& snapshot);
// The next two functions assume that their input has passed the checks in request_check.h.
// `segments` lists ranges of tokens, each with the keys that it may see. An empty list gives a mask
// that hides nothing; do not use that mask's token count.
layout::AttentionShape FromProto(const v1::AttentionShape& shape);
mask::Mask FromProto(const google::protobuf::RepeatedPtrField<v1::AttentionSegment>& segments);
layout::Costs FromProto(const v1::Calibration& calibration);
layout::Links FromProto(const v1::LinkSpeeds& links);
v1::LinkSpeeds ToProto(const layout::Links& links);
// Attention runs on a context-parallel group of `ranks` ranks, for `passes` micro-batches a step.
v1::AttentionShape ToProto(const layout::AttentionShape& shape, int ranks, int passes);

// The caller must set the block layout's `reason`, and the calibration's other fields.
v1::BlockLayout ToProto(const layout::BlockLayout& items);
v1::Calibration ToProto(const layout::Costs& costs);

// Returns attention's cost in a step of `passes` micro-batches, given each block's cost for one.
v1::LayoutCost StepCost(const std::vector<layout::BlockCost>& blocks, double passes);

}  // namespace dsv::planner
