// Which rank of a context-parallel group computes which part of each block's self-attention.
//
// Clips differ in size, so ranges of queries are fractions. A layout changes speed, never results.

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
  // Fetches only the selected keys and values.
  bool selective = false;

  bool operator==(const WorkItem&) const = default;
};

using BlockLayout = std::vector<WorkItem>;  // Ordered by head, then by query.
using Layout = std::vector<BlockLayout>;    // By block.

// The query groups [begin, end) of one clip.
struct GroupRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const GroupRange&) const = default;
};

// The group at which `fraction`, in [0, 1], falls in a clip of `groups` query groups.
int64_t GroupAt(double fraction, int64_t groups);

// The fraction at which `rank`'s tokens start; 1 for `rank == ranks`. An item bounded by these very
// values coincides with the shards in clips of every size.
double ShardFraction(int rank, int ranks);

// The groups that `rank` holds outside attention. May be empty.
GroupRange ShardGroups(int rank, int ranks, int64_t groups);

// The groups that `item` covers. May be empty.
GroupRange ItemGroups(const WorkItem& item, int64_t groups);

// Whole heads in consecutive runs whose lengths differ by at most one. With fewer heads than
// ranks, some ranks get nothing.
BlockLayout UlyssesLayout(int heads, int ranks);

// Each rank computes every head for the queries that it holds, from all keys and values.
BlockLayout AllGatherLayout(int heads, int ranks);

// Names the item at fault, unless the items are in order, name known heads and ranks, and cover
// each head's [0, 1) exactly once. A rank may hold several items of one head.
std::optional<std::string> FindFault(const BlockLayout& items, int heads, int ranks);

}  // namespace dsv::layout
