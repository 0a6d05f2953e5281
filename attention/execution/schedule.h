// A layout says which rank computes which heads and queries. This file turns one block's layout
// into a schedule: the work that each rank does on one sequence, round by round.
//
// Every rank derives the same schedule. A round is one exchange of inputs and at most one task on
// each rank, so one round's transfers overlap another's compute. A rank's densest heads come first,
// because they compute longest and so hide the most transfers. attention/layout/rounds.h must
// predict the same rounds.
//
// A query group is a set of queries that share one selection of keys. Groups by content hold
// queries with similar features, and are formed within a cell. A cell is a fixed range of the
// tokens of one segment of the mask (see mask/mask.h).

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/defaults.h"
#include "attention/layout/layout.h"
#include "attention/mask/mask.h"

namespace dsv::attention {

using layout::ShardTokens;
using mask::TokenRange;

enum class TaskKind {
  kIdle,
  kDense,
  kSparse,
  kSelective,  // Sparse, and the rank fetches only the keys and values that it selects.
};

// A task is what one rank computes in one round: the same queries of one or more heads. A task
// includes all of the rank's work on those heads.
struct Task {
  TaskKind kind = TaskKind::kIdle;
  std::vector<int64_t> heads;  // Ascending.
  // These are whole query groups, in ascending ranges that do not touch.
  std::vector<TokenRange> queries;
  // The queries that the rank receives. Grouping by content needs whole cells, so these may be more
  // than it computes. It returns zeros for the extra ones.
  std::vector<TokenRange> held;
  // The heads of keys and values that the task reads, ascending. Each serves an equal number of
  // consecutive entries of `heads`.
  std::vector<int64_t> key_heads;
  // The keys that the rank holds for the task, end to end. They are all that the mask lets its
  // queries see in any task that reads these key heads.
  std::vector<TokenRange> keys;
  // Under grouped-query attention, several of a rank's tasks may read the same key heads. They run
  // in consecutive rounds. The first fetches the keys, and the others reuse them.
  bool reuses_keys = false;

  // Returns where `tokens` lie among the keys that the rank holds.
  TokenRange KeyRows(TokenRange tokens) const {
    return {layout::CountTokens(keys, {0, tokens.begin}),
            layout::CountTokens(keys, {0, tokens.end})};
  }
  std::vector<TokenRange> KeyRows(std::vector<TokenRange> ranges) const;
  // Returns `video` without the segments that the task does not hold. The task must have queries in
  // the video.
  mask::Mask HeldPartOf(const mask::Mask& video) const;
  int64_t QueryCount() const { return layout::CountTokens(queries); }
  int64_t QueriesBefore(int64_t token) const { return layout::CountTokens(queries, {0, token}); }
  auto operator<=>(const Task&) const = default;
};

using Round = std::vector<Task>;  // One task for each rank.

struct Schedule {
  mask::Mask video;
  int64_t tokens = 0;  // This includes the global tokens, such as text, that follow the video's.
  int64_t heads = 0;
  int64_t key_heads = 0;
  std::vector<TokenRange> shards;  // The tokens that each rank owns outside attention.
  std::vector<Round> rounds;
  // Whether each key's gradient is a sum over tasks. If not, exactly one task returns it.
  bool sums_key_gradients = false;
  // Whether any task receives queries that another task computes.
  bool cells_are_shared = false;
  int64_t cell = 0;  // The size of a cell. Grouping moves tokens only within their cell.

  auto operator<=>(const Schedule&) const = default;
};

struct ScheduleOptions {
  int ranks = 1;
  mask::Mask video;
  int64_t global_tokens = 0;
  int64_t heads_per_key = 1;  // The number of consecutive heads that share their keys and values.
  int64_t group_size = 0;
  int64_t shard_unit = group_size;  // Each rank owns a multiple of this number of tokens.
  bool groups_by_content = false;
  // If this is false, every task fetches all the keys that it may see. Tasks also fetch all those
  // keys if `heads_per_key` is above 1.
  bool may_fetch_selectively = true;
  // A rank's work on many heads is cut into several tasks, so that transfers overlap compute. Each
  // of them keeps at least this number of queries, summed over its heads.
  int64_t chunk_queries = layout::kChunkQueries;
};

// `items` must be valid. `key_counts` gives the number of keys that each head selects, or
// kDenseHead. On a single rank, each task has consecutive heads and the tasks are in the order of
// their heads, so that no tensor needs to be copied.
Schedule MakeSchedule(const layout::BlockLayout& items, std::span<const int64_t> key_counts,
                      const ScheduleOptions& options);

}  // namespace dsv::attention
