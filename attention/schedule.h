// One block's layout, resolved for one clip into what each rank computes, round by round.
//
// Every rank derives the same schedule. A round is one exchange and at most one kernel call on each
// rank, so one round's transfers overlap another's compute. A rank's densest heads come first: they
// compute longest for the rows that they take, and so hide the most. The cost model follows this.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/defaults.h"
#include "attention/layout/layout.h"
#include "attention/sparsity/token_range.h"

namespace dsv::attention {

using sparsity::TokenRange;

enum class TaskKind {
  kIdle,
  kDense,
  kSparse,
  kSelective,  // Sparse, and receives only the K and V rows that it selects.
};

// The same queries of some heads. It holds all that its rank computes of them, so a rank receives a
// head's keys once.
struct Task {
  TaskKind kind = TaskKind::kIdle;
  std::vector<int64_t> heads;       // Ascending.
  std::vector<TokenRange> queries;  // Ascending whole groups, not touching.
  // The queries that it receives. Groups by content draw on whole cells, so these may be more; it
  // returns zeros for the rest.
  std::vector<TokenRange> held;

  int64_t QueryCount() const;
  int64_t QueriesBefore(int64_t token) const;
  auto operator<=>(const Task&) const = default;
};

using Round = std::vector<Task>;  // By rank.

struct Schedule {
  int64_t tokens = 0;
  int64_t grid_tokens = 0;         // Those after these are global.
  std::vector<TokenRange> shards;  // What each rank holds outside attention.
  std::vector<Round> rounds;
  // Whether one task alone reads each head's keys, all of them.
  bool heads_are_whole = true;
  // Whether any task holds queries that another computes.
  bool cells_are_shared = false;
  int64_t cell = 0;  // Tokens are grouped within aligned runs of this many.

  auto operator<=>(const Schedule&) const = default;
};

struct ScheduleOptions {
  int ranks = 1;
  int64_t tokens = 0;
  int64_t global_tokens = 0;  // The last of those.
  int64_t group_size = 0;
  int64_t shard_unit = group_size;  // Ranks hold whole runs of this many tokens.
  bool groups_by_content = false;
  // False if choosing keys takes the keys themselves.
  bool may_fetch_selectively = true;
  // A task is cut into chunks of heads that have at least this many queries in all.
  int64_t chunk_queries = layout::kChunkQueries;
};

TokenRange ShardTokens(int rank, int ranks, int64_t tokens, int64_t unit);

// `items` is valid, and `key_counts` is the block's dispatch. On one rank, tasks are runs of
// consecutive heads, which need no copy.
Schedule MakeSchedule(const layout::BlockLayout& items, std::span<const int64_t> key_counts,
                      const ScheduleOptions& options);

}  // namespace dsv::attention
