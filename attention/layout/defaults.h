// Choices that attention makes, and that a plan made before it runs must assume too.

#pragma once

#include <algorithm>
#include <cstdint>

namespace dsv::layout {

// The mean density under `rule: budget`, unless one is named.
inline constexpr double kUsualDensity = 0.125;

// A model that is always dense has no groups; ranks then share tokens out in runs of this many.
inline constexpr int kDenseGroupSize = 32;

// Groups start at this size, unless one is named or the clips are small.
constexpr int LargestGroupSize(bool on_cpu) { return on_cpu ? 128 : 256; }

// Selections beyond this share of a GPU's memory wait on the host.
inline constexpr double kSelectionMemoryShare = 1.0 / 16;

// So that transfers overlap compute, heads that a rank could run in one call are cut into a few
// chunks, each with at least this many queries in all.
inline constexpr int64_t kChunkQueries = 1 << 16;
constexpr int64_t ChunkCount(int64_t heads, int64_t queries,
                             int64_t chunk_queries = kChunkQueries) {
  return std::clamp<int64_t>(heads * queries / chunk_queries, 1, std::min<int64_t>(heads, 4));
}

}  // namespace dsv::layout
