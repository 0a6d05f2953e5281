#include "attention/schedule.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "attention/sparsity/density.h"
#include "kernels/selection.h"

namespace dsv::attention {
namespace {

TokenRange TokensOf(layout::GroupRange groups, int64_t tokens, int64_t group_size) {
  return {std::min(groups.begin * group_size, tokens), std::min(groups.end * group_size, tokens)};
}

void Append(std::vector<TokenRange>& ranges, TokenRange range) {
  if (range.size() == 0) return;
  if (!ranges.empty() && ranges.back().end >= range.begin) {
    ranges.back().end = range.end;
  } else {
    ranges.push_back(range);
  }
}

std::vector<TokenRange> WholeCells(const std::vector<TokenRange>& queries,
                                   const Schedule& schedule) {
  const int64_t cell = schedule.cell;
  const TokenRange grid = {0, schedule.grid_tokens};
  std::vector<TokenRange> held;
  for (const TokenRange& range : queries) {
    if (range.begin < grid.end) {
      Append(held,
             grid.Intersect({range.begin / cell * cell, kernels::CeilDiv(range.end, cell) * cell}));
    }
    Append(held, range.Intersect({grid.end, schedule.tokens}));
  }
  return held;
}

// Returns, for each rank, one task for each head in which it has work.
std::vector<std::vector<Task>> TasksByHead(const layout::BlockLayout& items,
                                           std::span<const int64_t> key_counts,
                                           const ScheduleOptions& options) {
  const int64_t groups = kernels::CeilDiv(options.tokens, options.group_size);
  const int64_t grid_tokens = options.tokens - options.global_tokens;
  const bool may_select = options.may_fetch_selectively && options.ranks > 1;
  std::vector<std::vector<Task>> by_rank(options.ranks);
  for (const layout::WorkItem& item : items) {
    const TokenRange range =
        TokensOf(layout::ItemGroups(item, groups), options.tokens, options.group_size);
    if (range.size() <= 0) continue;
    std::vector<Task>& tasks = by_rank[item.rank];
    if (tasks.empty() || tasks.back().heads.front() != item.head) {
      tasks.push_back({.kind = TaskKind::kSelective, .heads = {item.head}});
    }
    Task& task = tasks.back();
    // Global queries see every key, and they come last.
    if (key_counts[item.head] == sparsity::kDenseHead ||
        (task.queries.empty() && range.begin >= grid_tokens) || task.kind == TaskKind::kDense) {
      task.kind = TaskKind::kDense;
    } else if (!may_select || !item.selective || range.end > grid_tokens) {
      task.kind = TaskKind::kSparse;
    }
    Append(task.queries, range);
  }
  return by_rank;
}

void SortDensestFirst(std::vector<Task>& tasks, std::span<const int64_t> key_counts) {
  std::ranges::stable_sort(tasks, std::greater(), [&](const Task& task) {
    return task.kind == TaskKind::kDense ? std::numeric_limits<int64_t>::max()
                                         : key_counts[task.heads.front()];
  });
}

std::vector<Task> MergeAlike(std::vector<Task> tasks, bool only_neighbours) {
  std::vector<Task> merged;
  for (Task& task : tasks) {
    const auto alike = std::ranges::find_if(merged, [&](const Task& other) {
      return other.kind == task.kind && other.queries == task.queries &&
             (!only_neighbours || other.heads.back() + 1 == task.heads.front());
    });
    if (alike == merged.end()) {
      merged.push_back(std::move(task));
    } else {
      alike->heads.push_back(task.heads.front());
    }
  }
  return merged;
}

std::vector<Task> CutIntoChunks(const std::vector<Task>& tasks, int64_t chunk_queries) {
  std::vector<Task> chunks;
  for (const Task& task : tasks) {
    const int64_t heads = std::ssize(task.heads);
    const int64_t count = layout::ChunkCount(heads, task.QueryCount(), chunk_queries);
    for (int64_t chunk = 0; chunk < count; ++chunk) {
      chunks.push_back({.kind = task.kind,
                        .heads = {task.heads.begin() + chunk * heads / count,
                                  task.heads.begin() + (chunk + 1) * heads / count},
                        .queries = task.queries});
      std::ranges::sort(chunks.back().heads);
    }
  }
  return chunks;
}

}  // namespace

int64_t Task::QueryCount() const {
  int64_t count = 0;
  for (const TokenRange& range : queries) count += range.size();
  return count;
}

int64_t Task::QueriesBefore(int64_t token) const {
  int64_t count = 0;
  for (const TokenRange& range : queries) count += range.Intersect({0, token}).size();
  return count;
}

TokenRange ShardTokens(int rank, int ranks, int64_t tokens, int64_t unit) {
  return TokensOf(layout::ShardGroups(rank, ranks, kernels::CeilDiv(tokens, unit)), tokens, unit);
}

Schedule MakeSchedule(const layout::BlockLayout& items, std::span<const int64_t> key_counts,
                      const ScheduleOptions& options) {
  const bool alone = options.ranks == 1;
  Schedule schedule{.tokens = options.tokens,
                    .grid_tokens = options.tokens - options.global_tokens,
                    .cell = options.groups_by_content ? kernels::kCell : kernels::kKeyRun};
  std::vector<std::vector<Task>> by_rank = TasksByHead(items, key_counts, options);
  for (int rank = 0; rank < options.ranks; ++rank) {
    schedule.shards.push_back(ShardTokens(rank, options.ranks, options.tokens, options.shard_unit));
    if (!alone) SortDensestFirst(by_rank[rank], key_counts);
    std::vector<Task> tasks = MergeAlike(std::move(by_rank[rank]), alone);
    if (!alone) tasks = CutIntoChunks(tasks, options.chunk_queries);
    if (tasks.size() > schedule.rounds.size()) {
      schedule.rounds.resize(tasks.size(), Round(options.ranks));
    }
    for (size_t round = 0; round < tasks.size(); ++round) {
      if (tasks[round].kind == TaskKind::kSelective || tasks[round].QueryCount() < options.tokens) {
        schedule.heads_are_whole = false;
      }
      Task& task = schedule.rounds[round][rank] = std::move(tasks[round]);
      const bool takes_cells = options.groups_by_content && task.kind != TaskKind::kDense;
      task.held = takes_cells ? WholeCells(task.queries, schedule) : task.queries;
      schedule.cells_are_shared |= task.held != task.queries;
    }
  }
  return schedule;
}

}  // namespace dsv::attention
