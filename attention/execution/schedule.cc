#include "attention/execution/schedule.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "attention/layout/query_groups.h"
#include "attention/sparsity/density.h"
#include "kernels/runs.h"

namespace dsv::attention {
namespace {

// A bundle is one rank's tasks that all read the same key heads. A bundle has several tasks only if
// query heads that share a key head differ in TaskKind or in queries.
using Bundle = std::vector<Task>;

void Append(auto& to, const auto& more) { to.insert(to.end(), more.begin(), more.end()); }

// Returns each rank's tasks, with a separate task for each head that the rank works on.
std::vector<std::vector<Task>> TasksByHead(const layout::BlockLayout& items,
                                           std::span<const int64_t> key_counts,
                                           const layout::QueryGroups& groups,
                                           const ScheduleOptions& options) {
  const int64_t video_tokens = options.video.tokens();
  const bool may_select =
      options.may_fetch_selectively && options.heads_per_key == 1 && options.ranks > 1;
  std::vector<std::vector<Task>> by_rank(options.ranks);
  for (const layout::WorkItem& item : items) {
    const TokenRange range = groups.Tokens(groups.Of(item));
    if (range.size() <= 0) continue;
    std::vector<Task>& tasks = by_rank[item.rank];
    if (tasks.empty() || tasks.back().heads.front() != item.head) {
      tasks.push_back({.kind = TaskKind::kSelective,
                       .heads = {item.head},
                       .key_heads = {item.head / options.heads_per_key}});
    }
    Task& task = tasks.back();
    // The queries of global tokens, such as text, come last and always run dense.
    if (key_counts[item.head] == sparsity::kDenseHead ||
        (task.queries.empty() && range.begin >= video_tokens) || task.kind == TaskKind::kDense) {
      task.kind = TaskKind::kDense;
    } else if (!may_select || !item.selective || range.end > video_tokens) {
      task.kind = TaskKind::kSparse;
    }
    task.queries.push_back(range);
    task.queries = mask::Merged(std::move(task.queries));
  }
  return by_rank;
}

void SortDensestFirst(std::vector<Task>& tasks, std::span<const int64_t> key_counts) {
  std::ranges::stable_sort(tasks, std::greater(), [&](const Task& task) {
    return task.kind == TaskKind::kDense ? std::numeric_limits<int64_t>::max()
                                         : key_counts[task.heads.front()];
  });
}

// Partitions `items` into lists whose members match under `alike`, in order of first appearance.
// With `only_neighbours`, only consecutive items can be in the same list.
template <typename Item, typename Alike>
std::vector<std::vector<Item>> Gather(std::vector<Item> items, bool only_neighbours,
                                      const Alike& alike) {
  std::vector<std::vector<Item>> lists;
  for (Item& item : items) {
    const auto first = only_neighbours && !lists.empty() ? lists.end() - 1 : lists.begin();
    const auto found = std::find_if(first, lists.end(),
                                    [&](const auto& list) { return alike(list.front(), item); });
    (found == lists.end() ? lists.emplace_back() : *found).push_back(std::move(item));
  }
  return lists;
}

bool RunTogether(const Task& a, const Task& b) {
  return a.kind == b.kind && a.queries == b.queries && a.heads.size() == b.heads.size();
}

std::vector<Bundle> BundlesByKeyHead(std::vector<Task> tasks, bool only_neighbours) {
  const auto share_keys = [](const Task& a, const Task& b) { return a.key_heads == b.key_heads; };
  std::vector<Bundle> bundles;
  for (std::vector<Task>& of_key_head : Gather(std::move(tasks), only_neighbours, share_keys)) {
    Bundle& bundle = bundles.emplace_back();
    for (std::vector<Task>& alike : Gather(std::move(of_key_head), only_neighbours, RunTogether)) {
      Task& task = bundle.emplace_back(std::move(alike.front()));
      for (const Task& other : std::span(alike).subspan(1)) Append(task.heads, other.heads);
      std::ranges::sort(task.heads);
    }
  }
  return bundles;
}

// Merges bundles of different key heads. The bundles' i-th tasks must satisfy RunTogether.
Bundle Join(std::span<Bundle> bundles) {
  std::ranges::sort(bundles, {}, [](const Bundle& bundle) { return bundle[0].key_heads[0]; });
  Bundle joined = std::move(bundles.front());
  for (const Bundle& bundle : bundles.subspan(1)) {
    for (size_t i = 0; i < joined.size(); ++i) {
      Append(joined[i].heads, bundle[i].heads);
      Append(joined[i].key_heads, bundle[i].key_heads);
    }
  }
  return joined;
}

// Merges one rank's single-head tasks where possible, and returns the bundles in running order.
std::vector<Bundle> BundlesOfRank(std::vector<Task> tasks, const ScheduleOptions& options) {
  const bool alone = options.ranks == 1;
  const auto alike = [&](const Bundle& a, const Bundle& b) {
    return (!alone || a.size() == 1) && std::ranges::equal(a, b, RunTogether);
  };
  std::vector<Bundle> bundles;
  for (auto& list : Gather(BundlesByKeyHead(std::move(tasks), alone), alone, alike)) {
    int64_t queries = 0;
    for (const Task& task : list.front()) queries += task.QueryCount() * std::ssize(task.heads);
    const int64_t size = std::ssize(list);
    const int64_t chunks = alone ? 1 : layout::ChunkCount(size, queries, options.chunk_queries);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      bundles.push_back(
          Join({list.begin() + chunk * size / chunks, list.begin() + (chunk + 1) * size / chunks}));
    }
  }
  return bundles;
}

void SetInputs(Bundle& bundle, const layout::QueryGroups& groups, bool groups_by_content) {
  std::vector<TokenRange> queries;
  for (Task& task : bundle) {
    Append(queries, task.queries);
    task.received = task.queries;
    if (!groups_by_content || task.kind == TaskKind::kDense) continue;
    for (TokenRange& range : task.received) range = groups.WholeCells(range);
    task.received = mask::Merged(std::move(task.received));
  }
  for (Task& task : bundle) {
    task.keys = groups.VisibleFrom(queries);
    task.reuses_keys = &task != &bundle.front();
  }
}

}  // namespace

std::vector<TokenRange> Task::KeyRows(std::vector<TokenRange> ranges) const {
  for (TokenRange& range : ranges) range = KeyRows(range);
  return mask::Merged(std::move(ranges));
}

mask::Mask Task::ReceivedPartOf(const mask::Mask& video) const {
  if (KeyRows(TokenRange{0, video.tokens()}).size() == video.tokens()) return video;
  std::vector<mask::Segment> segments;
  for (const TokenRange& range : keys) {
    for (const mask::Segment& segment : video.SegmentsIn(range)) {
      segments.push_back({segment.grid, KeyRows(segment.tokens)});
      // Leaving out segments can make two ranges of visible keys adjacent. Merging those ranges
      // could change the selected keys, because each range is sampled separately.
      for (const TokenRange& seen : segment.visible) {
        if (KeyRows(seen).size() > 0) segments.back().visible.push_back(KeyRows(seen));
      }
    }
  }
  return mask::Mask(std::move(segments));
}

Schedule MakeSchedule(const layout::BlockLayout& items, std::span<const int64_t> key_counts,
                      const ScheduleOptions& options) {
  const layout::QueryGroups groups(options.video, options.global_tokens, options.group_size);
  Schedule schedule{.video = options.video,
                    .tokens = groups.tokens(),
                    .heads = std::ssize(key_counts),
                    .key_heads = std::ssize(key_counts) / options.heads_per_key,
                    .cell = options.groups_by_content ? kernels::kCell : kernels::kKeyRun};
  std::vector<std::vector<Task>> by_rank = TasksByHead(items, key_counts, groups, options);
  int64_t fetched_keys = 0;
  for (int rank = 0; rank < options.ranks; ++rank) {
    schedule.shards.push_back(
        ShardTokens(rank, options.ranks, groups.tokens(), options.shard_unit));
    if (options.ranks > 1) SortDensestFirst(by_rank[rank], key_counts);
    size_t round = 0;
    for (Bundle& bundle : BundlesOfRank(std::move(by_rank[rank]), options)) {
      SetInputs(bundle, groups, options.groups_by_content);
      for (Task& task : bundle) {
        if (!task.reuses_keys)
          fetched_keys += layout::CountTokens(task.keys) * std::ssize(task.key_heads);
        schedule.sums_key_gradients |= task.kind == TaskKind::kSelective;
        schedule.cells_are_shared |= task.received != task.queries;
        if (round == schedule.rounds.size()) schedule.rounds.emplace_back(options.ranks);
        schedule.rounds[round++][rank] = std::move(task);
      }
    }
  }
  // Every key is fetched at least once, so more fetches than keys means that tasks share a key.
  schedule.sums_key_gradients |= fetched_keys > schedule.tokens * schedule.key_heads;
  return schedule;
}

}  // namespace dsv::attention
