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

// The sizes that a layout must match. `ranks` is the number of ranks that work on the same clip.
struct LayoutShape {
  int blocks = 0;
  int heads = 0;
  int ranks = 0;
};

// Returns the layout that a job starts with, whose version is 0. Each rank gets an equal share of
// the heads, as in Ulysses. If `policy` asks for all-gather, each rank instead gets an equal share
// of every head's queries.
v1::Layout InitialLayout(v1::LayoutPolicy policy, const LayoutShape& shape);

// Returns INVALID_ARGUMENT if `message` is invalid for `shape`. `message.version` is not checked.
absl::Status ValidateLayout(const v1::Layout& message, const LayoutShape& shape);

layout::Layout FromProto(const v1::Layout& message);
layout::HeadLoads FromProto(const v1::SparsitySnapshot& snapshot);
// `shape` and `segments`, in the next two functions, must have passed the checks in
// request_check.h. Each segment is a range of tokens, with the keys that those tokens may see. If
// `segments` is empty, the returned mask hides no keys, and its token count is meaningless.
layout::AttentionShape FromProto(const v1::AttentionShape& shape);
mask::Mask FromProto(const google::protobuf::RepeatedPtrField<v1::AttentionSegment>& segments);
layout::Costs FromProto(const v1::Calibration& calibration);
layout::Links FromProto(const v1::LinkSpeeds& links);
v1::LinkSpeeds ToProto(const layout::Links& links);
// `ranks` is the number of ranks that share a clip, and `passes` is their micro-batches per step.
v1::AttentionShape ToProto(const layout::AttentionShape& shape, int ranks, int passes);

// These two functions leave some fields for the caller to set: v1::BlockLayout's `reason`, and
// every field of v1::Calibration that layout::Costs lacks.
v1::BlockLayout ToProto(const layout::BlockLayout& items);
v1::Calibration ToProto(const layout::Costs& costs);

// Returns attention's cost in a training step of `passes` micro-batches. `blocks` holds attention's
// cost in each transformer block for one micro-batch.
v1::LayoutCost StepCost(const std::vector<layout::BlockCost>& blocks, double passes);

}  // namespace dsv::planner
