// The rules of layout.proto, shared by the planner that writes layouts and the ranks that run them.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/parallel_spec.pb.h"

namespace dsv {

// The query groups [begin, end) of one clip.
struct GroupRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const GroupRange&) const = default;
};

// What a layout must cover. `ranks` is the size of one context-parallel group.
struct LayoutShape {
  int blocks = 0;
  int heads = 0;
  int ranks = 0;
};

// The group at which `fraction`, in [0, 1], falls in a clip of `groups` query groups.
int64_t GroupAt(double fraction, int64_t groups);

// The fraction at which `rank`'s tokens start; 1 for `rank == ranks`. An item bounded by these very
// values coincides with the shards in clips of every size.
double ShardFraction(int rank, int ranks);

// The groups that `rank` holds outside attention. May be empty.
GroupRange ShardGroups(int rank, int ranks, int64_t groups);

// The groups that `item` covers. May be empty.
GroupRange ItemGroups(const v1::WorkItem& item, int64_t groups);

// Appends an item to `block`.
void AddWorkItem(v1::BlockLayout& block, int head, double query_begin, double query_end, int rank,
                 v1::KeyTransfer key_transfer);

// Whole heads in consecutive runs whose lengths differ by at most one. With fewer heads than
// ranks, some ranks get nothing.
v1::BlockLayout UlyssesBlockLayout(int heads, int ranks);

// Each rank computes every head for the queries that it holds, from all keys and values.
v1::BlockLayout AllGatherBlockLayout(int heads, int ranks);

// Version 0, which a job starts on: all-gather if that is pinned, and otherwise Ulysses.
v1::Layout InitialLayout(v1::LayoutPolicy policy, const LayoutShape& shape);

// INVALID_ARGUMENT, naming the item at fault, unless the items are in order, name known heads,
// ranks and transfers, and cover each head's [0, 1) exactly once. A rank may hold several items of
// one head.
absl::Status ValidateBlockLayout(const v1::BlockLayout& block, int heads, int ranks);

// The same for every block, and for the counts of blocks and ranks. Whether the version is stale
// is for the caller to judge.
absl::Status ValidateLayout(const v1::Layout& layout, const LayoutShape& shape);

}  // namespace dsv
