// A layout says which rank of a context-parallel group computes which heads and queries in each
// transformer block. A context-parallel group is the ranks that split one sequence's tokens.
//
// Outside attention, each rank owns a contiguous range of the tokens, which is its shard. Inside
// attention, a layout may give the rank other queries to compute. A layout gives ranges of queries
// as fractions of a head's work (see query_groups.h), so that it applies to sequences of any size
// and attention mask. The choice of layout changes results only by rounding.

#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attention/mask/tokens.h"

namespace dsv::layout {

using mask::TokenRange;

// A range [begin, end) of one head's queries, and the rank that computes attention for that range.
// The bounds are fractions of the head's compute work, from 0 to 1.
struct WorkItem {
  int head = 0;
  int rank = 0;
  double begin = 0;
  double end = 1;
  // Whether `rank` fetches only the keys and values that sparse attention selects for the range.
  bool selective = false;

  bool operator==(const WorkItem&) const = default;
};

using BlockLayout = std::vector<WorkItem>;  // Ordered by head, then by query.
using Layout = std::vector<BlockLayout>;    // One entry for each block.

// Returns how many tokens in `ranges` lie within `limits`. The ranges must not overlap.
int64_t CountTokens(std::span<const TokenRange> ranges,
                    TokenRange limits = {0, std::numeric_limits<int64_t>::max()});

// Returns the fraction of the tokens that come before `rank`'s shard, or 1 for `rank == ranks`.
// Without an attention mask, a WorkItem bounded by these fractions covers exactly one shard.
double ShardFraction(int rank, int ranks);

// Returns the tokens that `rank` owns in a sequence of `tokens` tokens. The boundaries between
// ranks are multiples of `unit`, so a rank may own none.
TokenRange ShardTokens(int rank, int ranks, int64_t tokens, int64_t unit);

// Gives each rank consecutive whole heads, as DeepSpeed-Ulysses does. The ranks' numbers of heads
// differ by at most one. If there are fewer heads than ranks, some ranks get no work.
BlockLayout UlyssesLayout(int heads, int ranks);

// Gives each rank an equal part of every head's work, so every rank gathers the keys and values of
// all heads. Without an attention mask, each rank computes exactly the queries of its shard.
BlockLayout AllGatherLayout(int heads, int ranks);

// Returns an error message for the first invalid item, or nothing if all are valid. Items must be
// ordered by head and then by query, name heads and ranks that exist, and cover each head's [0, 1)
// exactly once. A rank may have several items of one head.
std::optional<std::string> ValidationError(const BlockLayout& items, int heads, int ranks);

}  // namespace dsv::layout
