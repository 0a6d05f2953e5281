// Attention and the planner share these constants, so that predictions match what attention does.

#pragma once

#include <algorithm>
#include <cstdint>

namespace dsv::layout {

// The default mean density (the fraction of the keys that a query attends to) under `sparsity.rule:
// budget`. The planner also assumes this density until one has been measured.
inline constexpr double kUsualDensity = 0.125;

// If attention is always dense, the ranks split a clip's tokens at multiples of this number.
inline constexpr int kDenseGroupSize = 32;

// Returns the default number of queries in a query group (queries that attend to the same selected
// keys). Small clips get smaller groups.
constexpr int LargestGroupSize(bool on_cpu) { return on_cpu ? 128 : 256; }

// The bit masks of selected keys, which are saved for the backward pass, may use at most this
// fraction of a GPU's memory. Masks beyond that limit move to host memory.
inline constexpr double kSelectionMemoryShare = 1.0 / 16;

// A rank splits the heads of one kernel call into up to four chunks, so that one chunk's transfers
// overlap another chunk's compute. Heads are split only if the chunks average at least this number
// of queries, summed over a chunk's heads.
inline constexpr int64_t kChunkQueries = 1 << 16;
constexpr int64_t ChunkCount(int64_t heads, int64_t queries,
                             int64_t chunk_queries = kChunkQueries) {
  return std::clamp<int64_t>(heads * queries / chunk_queries, 1, std::min<int64_t>(heads, 4));
}

}  // namespace dsv::layout
