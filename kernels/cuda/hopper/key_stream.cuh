// The producer that the forward and the query gradient share. In both, a piece of work is 128
// queries, 64 to a consumer and held in its registers, past which a whole list streams in tiles.

#pragma once

#include "kernels/cuda/hopper/pipeline.cuh"

namespace dsv::kernels::cuda::hopper {

inline constexpr int kBlockQueries = 2 * kProductRows;
inline constexpr int kTileKeys = kListUnit;

__host__ DSV_DEVICE int QueryBlocksPerHead(const AttentionProblem& problem) {
  return problem.groups * (problem.group_size / kBlockQueries);
}

__host__ DSV_DEVICE int QueryBlocks(const AttentionProblem& problem) {
  return problem.batch * problem.heads * QueryBlocksPerHead(problem);
}

DSV_DEVICE QueryPair QueriesOf(const AttentionProblem& problem, const Work& work, int consumer) {
  return {work.batch, work.head, work.first_query + consumer * kProductRows + ProductRow(),
          problem.queries};
}

// Starts a piece's rows on their way to L2, ahead of the consumers' loads.
DSV_DEVICE void PrefetchQueries(const AttentionProblem& problem, const Rows& rows,
                                const Work& work) {
  const int row = work.first_query + threadIdx.x;
  if (row < problem.queries) PrefetchRow(RowOf(rows, work.batch, work.head, row));
}

struct KeyStream {
  static constexpr int kStages = 3;
  using KeyTile = Tile<kTileKeys>;
  using Position = Cursor<kStages>;

  KeyTile keys[kStages];
  KeyTile values[kStages];
  alignas(16) float bias[kStages][kTileKeys];  // Guarded with the keys.
  Ring<kStages> key_ring;
  Ring<kStages> value_ring;
  WorkQueue queue;

  DSV_DEVICE void Init() {
    key_ring.Init(8);
    value_ring.Init(8);
    queue.Init();
  }

  // The producer's whole life. It calls `on_work` before each piece and `on_tile` after each tile.
  template <typename OnWork, typename OnTile>
  DSV_DEVICE void Produce(const AttentionProblem& problem, const OnWork& on_work,
                          const OnTile& on_tile) {
    Position at;
    const auto describe = [&](int index) { return Describe(problem, index); };
    queue.Produce(problem.work_counters, describe, [&](const Work& work) {
      on_work(work);
      const EntryRows key_rows(problem.key, problem.tail_key, problem.keys, work.batch, work.head);
      const EntryRows value_rows(problem.value, problem.tail_value, problem.keys, work.batch,
                                 work.head);
      const int* list = ListOf(problem, work.batch, work.head, work.group);
      for (int entry = 0; entry < work.end; entry += kTileKeys) {
        int entries[KeyTile::kRowsPerThread];
        LoadEntries(list + entry, entries);
        key_ring.WaitUntilEmpty(at);
        keys[at.slot].Gather(key_rows, entries, entry < work.biased);
        if (entry < work.biased && threadIdx.x < kTileKeys / 4) {
          Copy16(SharedAddress(&bias[at.slot][4 * threadIdx.x]),
                 BiasOf(problem, work.batch, work.head, work.group) + entry + 4 * threadIdx.x);
        }
        key_ring.Fill(at);
        value_ring.WaitUntilEmpty(at);
        values[at.slot].Gather(value_rows, entries, entry < work.biased);
        value_ring.Fill(at);
        at.Advance();
        on_tile();
      }
    });
  }

 private:
  // A head's pieces are consecutive, so that its keys and values stay in L2.
  static DSV_DEVICE Work Describe(const AttentionProblem& problem, int index) {
    if (index >= QueryBlocks(problem)) return {.batch = -1};
    const int first_query = index % QueryBlocksPerHead(problem) * kBlockQueries;
    index /= QueryBlocksPerHead(problem);
    const int batch = index % problem.batch;
    const int head = problem.heads_longest_first[index / problem.batch];
    const int group = first_query / problem.group_size;
    const ListExtent extent = problem.lists.extents[GroupIndex(problem, batch, head, group)];
    const int end = first_query < problem.queries ? extent.length : 0;
    return {batch, head, group, first_query, end, extent.biased};
  }
};

}  // namespace dsv::kernels::cuda::hopper
