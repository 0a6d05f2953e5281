// Which rank of a context-parallel group computes which part of each block's self-attention.
//
// Each rank owns a run of a clip's tokens (its shard) outside attention. A layout may give a rank
// other queries to compute inside attention. Clips differ in size, so ranges of queries are
// fractions. A layout changes results only by rounding.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dsv::layout {

// The fractions [begin, end) of one head's queries, and the rank that computes them.
struct WorkItem {
  int head = 0;
  int rank = 0;
  double begin = 0;
  double end = 1;
  // Whether the rank fetches only the keys and values that these queries select.
  bool selective = false;

  bool operator==(const WorkItem&) const = default;
};

using BlockLayout = std::vector<WorkItem>;  // Ordered by head, then by query.
using Layout = std::vector<BlockLayout>;    // One entry for each block.

// The query groups [begin, end) of one clip. A group is a run of queries that share one list of
// keys.
struct GroupRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const GroupRange&) const = default;
};

// The group at which `fraction`, in [0, 1], falls in a clip of `groups` query groups.
int64_t GroupAt(double fraction, int64_t groups);

// The fraction at which `rank`'s shard starts, or 1 for `rank == ranks`. An item with exactly these
// bounds matches the shard in clips of every size.
double ShardFraction(int rank, int ranks);

// The groups that `rank` owns outside attention. The range may be empty.
GroupRange ShardGroups(int rank, int ranks, int64_t groups);

// The groups that `item` covers. The range may be empty.
GroupRange ItemGroups(const WorkItem& item, int64_t groups);

// Gives each rank a run of whole heads, as DeepSpeed-Ulysses does. The runs' lengths differ by at
// most one. If there are fewer heads than ranks, some ranks get nothing.
BlockLayout UlyssesLayout(int heads, int ranks);

// Each rank computes every head for the queries that it owns, and gathers all keys and values.
BlockLayout AllGatherLayout(int heads, int ranks);

// Returns a message that names the first invalid item, if there is one. Valid items are in order,
// name known heads and ranks, and cover each head's [0, 1) exactly once. A rank may have several
// items of one head.
std::optional<std::string> FindFault(const BlockLayout& items, int heads, int ranks);

}  // namespace dsv::layout
