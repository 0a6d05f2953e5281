// A layout says which rank computes which heads and queries. This file turns one block's layout
// into a schedule: the work that each rank does on one sequence, round by round.
//
// Every rank computes the same schedule. A round is one exchange of inputs, followed by at most one
// task on each rank, and one round's transfers overlap another's compute. A rank runs the heads
// that select the most keys first, because those heads take longest, which gives later rounds'
// inputs the most time to arrive. RoundsOf in layout/rounds.h must predict the same rounds.
//
// A query group is a set of queries that attend to the same selected keys. Grouping by content puts
// similar queries in one group, by sorting the queries within each cell. A cell is a fixed range of
// tokens inside one segment of the attention mask (see mask/mask.h).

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

// A task is what one rank computes in one round: the same ranges of queries in one or more heads.
// The rank has no other task for those heads.
struct Task {
  TaskKind kind = TaskKind::kIdle;
  std::vector<int64_t> heads;  // Ascending.
  // The queries to compute, as ascending ranges of whole query groups, with gaps between them.
  std::vector<TokenRange> queries;
  // The queries that the rank receives. Grouping by content needs whole cells, so the rank may
  // receive more queries than it computes. The task's output for the extra queries is zero.
  std::vector<TokenRange> received;
  // The key and value heads that the task reads, in ascending order. Under grouped-query attention,
  // each key head is shared by an equal number of consecutive entries of `heads`.
  std::vector<int64_t> key_heads;
  // The ranges of keys that the rank receives, which arrive concatenated. Tasks on one rank that
  // read the same `key_heads` share these keys, so the ranges cover what all those tasks see.
  std::vector<TokenRange> keys;
  // Whether the task uses the keys that the previous round's task had, instead of fetching them.
  // Under grouped-query attention, a rank's tasks that read the same key heads run consecutively.
  bool reuses_keys = false;

  // Returns the indices of `tokens` within the concatenated ranges of `keys`.
  TokenRange KeyRows(TokenRange tokens) const {
    return {layout::CountTokens(keys, {0, tokens.begin}),
            layout::CountTokens(keys, {0, tokens.end})};
  }
  std::vector<TokenRange> KeyRows(std::vector<TokenRange> ranges) const;
  // Returns the attention mask `video`, restricted to the mask's segments that lie in `keys`. At
  // least one of the task's queries must be a video token.
  mask::Mask ReceivedPartOf(const mask::Mask& video) const;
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
  // Whether the rank that owns a key must sum the key's gradients from several tasks. If not, only
  // one task reads each key.
  bool sums_key_gradients = false;
  // Whether any task receives queries that another task computes.
  bool cells_are_shared = false;
  int64_t cell = 0;  // The number of tokens in a cell (see the top of this file).

  auto operator<=>(const Schedule&) const = default;
};

struct ScheduleOptions {
  int ranks = 1;
  mask::Mask video;
  int64_t global_tokens = 0;
  int64_t heads_per_key = 1;  // The number of consecutive heads that share their keys and values.
  int64_t group_size = 0;
  int64_t shard_unit = group_size;  // The boundaries in Schedule::shards are multiples of this.
  bool groups_by_content = false;
  // Whether tasks may be of kind kSelective. This is ignored if `heads_per_key` is above 1.
  bool may_fetch_selectively = true;
  // A rank's work on many heads is split into several tasks, so that transfers overlap compute.
  // Each such task has at least this number of queries, summed over its heads.
  int64_t chunk_queries = layout::kChunkQueries;
};

// `items` must pass layout::ValidationError. `key_counts` has the number of keys that each head
// selects, or kDenseHead for a head that uses dense attention. If there is only one rank, the tasks
// take consecutive heads in ascending order, so that their inputs can be views instead of copies.
Schedule MakeSchedule(const layout::BlockLayout& items, std::span<const int64_t> key_counts,
                      const ScheduleOptions& options);

}  // namespace dsv::attention
