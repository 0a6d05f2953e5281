// Turns one block's layout into the work that each rank does on one clip, round by round.
//
// Every rank derives the same schedule. A round is one exchange of rows and at most one kernel call
// on each rank, so one round's transfers overlap another's compute. A rank's densest heads come
// first, because they compute longest and so hide the most transfers. attention/layout/rounds.h
// must predict the same rounds.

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
  kSelective,  // Sparse, and the rank fetches only the keys and values that it selects.
};

// What one rank computes in one round: the same queries of one or more heads. A task includes all
// of the rank's work on those heads, so the rank receives each head's keys once.
struct Task {
  TaskKind kind = TaskKind::kIdle;
  std::vector<int64_t> heads;  // Ascending.
  // Whole query groups, in ascending ranges with gaps between.
  std::vector<TokenRange> queries;
  // The queries that the rank receives. Grouping by content needs whole cells (fixed runs of
  // tokens), so these may be more than it computes. It returns zeros for the extra ones.
  std::vector<TokenRange> held;

  int64_t QueryCount() const;
  int64_t QueriesBefore(int64_t token) const;
  auto operator<=>(const Task&) const = default;
};

using Round = std::vector<Task>;  // One task for each rank.

struct Schedule {
  int64_t tokens = 0;
  // The number of video tokens. Global tokens, such as text, follow them.
  int64_t grid_tokens = 0;
  std::vector<TokenRange> shards;  // The tokens that each rank owns outside attention.
  std::vector<Round> rounds;
  // Whether each head is computed by a single task, which reads all of its keys.
  bool heads_are_whole = true;
  // Whether any task receives queries that another task computes.
  bool cells_are_shared = false;
  int64_t cell = 0;  // The size of a cell. Grouping moves tokens only within their cell.

  auto operator<=>(const Schedule&) const = default;
};

struct ScheduleOptions {
  int ranks = 1;
  int64_t tokens = 0;
  int64_t global_tokens = 0;  // The number of `tokens` that are global. They come last.
  int64_t group_size = 0;
  int64_t shard_unit = group_size;  // Each rank owns a multiple of this number of tokens.
  bool groups_by_content = false;
  // This is false if selection needs the full keys, so that all must be fetched.
  bool may_fetch_selectively = true;
  // A task is cut into chunks of heads, each with at least this number of queries over all its
  // heads.
  int64_t chunk_queries = layout::kChunkQueries;
};

TokenRange ShardTokens(int rank, int ranks, int64_t tokens, int64_t unit);

// `items` must be valid. `key_counts` gives the number of keys that each head selects, or
// kDenseHead. On a single rank, each task is a run of consecutive heads, so that no rows need to be
// copied.
Schedule MakeSchedule(const layout::BlockLayout& items, std::span<const int64_t> key_counts,
                      const ScheduleOptions& options);

}  // namespace dsv::attention
