// Sparse attention's forward pass; cuda/attention.h defines the terms. A block holds up to 128
// queries of one group in registers, and streams the group's list of keys past them.

#include <algorithm>

#include "kernels/cuda/portable/tiles.cuh"

namespace dsv::kernels::cuda::portable {
namespace {

constexpr int kMaxBlockQueries = 128;

// How many sets of 16 queries a warp holds. With only one, shared memory reads are the bottleneck.
template <int kDim>
constexpr int kSets = kDim > 128 ? 1 : 2;

template <int kDim>
constexpr int kTileKeys = kDim > 64 ? 32 : 64;

// A tile's list entries, spread over the lanes of each warp.
template <int kRows>
class WarpEntries {
 public:
  WarpEntries() = default;
  DSV_DEVICE explicit WarpEntries(const int* from)
      : low_(from[Lane()]), high_(kRows > 32 ? from[32 + Lane()] : 0) {}

  // The whole warp must call this, and all lanes' rows must be below 32 or all at least 32.
  DSV_DEVICE int operator[](int row) const {
    return __shfl_sync(kAllLanes, row < 32 ? low_ : high_, row);
  }

 private:
  int low_, high_;
};

template <int kDim>
struct Stage {
  Tile<kTileKeys<kDim>, kDim> keys, values;

  DSV_DEVICE void Gather(const AttentionProblem& problem, int batch, int head,
                         WarpEntries<kTileKeys<kDim>> entries) {
    const auto key_rows = EntryRows::OfKeys(problem, batch, head);
    const auto value_rows = EntryRows::OfValues(problem, batch, head);
    keys.Fill(blockDim.x, [&](int row, int byte) { return key_rows.At(entries[row], byte); });
    values.Fill(blockDim.x, [&](int row, int byte) { return value_rows.At(entries[row], byte); });
  }
};

// Adds the tail's first-order term to the output, in `memory` that the stages no longer need.
template <int kDim, int kOwn>
DSV_DEVICE void AddSlope(const AttentionProblem& problem, int batch, int head, int group,
                         char* memory, const RunningSoftmax (&softmax)[kOwn],
                         const uint32_t (&queries)[kOwn][kDim / 4],
                         float (&output)[kOwn][kDim / 2]) {
  constexpr int kRows = kDim < 128 ? kDim : 128;
  auto& tile = *reinterpret_cast<Tile<kRows, kDim>*>(memory);
  static_assert(sizeof(tile) <= 2 * sizeof(Stage<kDim>));
  const int first_row = SegmentOf(problem, group).index * kDim;
#pragma unroll
  for (int channel = 0; channel < kDim; channel += kRows) {
    __syncthreads();
    tile.Fill(blockDim.x, [&](int row, int byte) {
      return RowOf(problem.slopes, batch, head, first_row + channel + row) + byte;
    });
    uint32_t weights[kOwn][kRows / 4];
#pragma unroll
    for (int set = 0; set < kOwn; ++set)
      ScaleRows(queries[set] + channel / 4, softmax[set].TailTotals(), weights[set]);
    WaitForCopies();
    __syncthreads();
    tile.AddWeightedSum(output, InRegisters(weights), 0);
  }
}

template <int kDim>
__global__ void __launch_bounds__(2 * kMaxBlockQueries / kSets<kDim>)
    ForwardKernel(const __grid_constant__ AttentionProblem problem) {
  constexpr int kOwn = kSets<kDim>, kKeys = kTileKeys<kDim>;
  extern __shared__ __align__(16) char memory[];
  const int batch = blockIdx.z, head = problem.heads_longest_first[blockIdx.y];
  const int in_head = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * 16 * kOwn;
  const int group = blockIdx.x * (blockDim.x / 2 * kOwn) / problem.group_size;
  const ListExtent extent = ExtentOf(problem, batch, head, group);
  const auto pair = [&](int set) {
    const int place = extent.places.begin + in_head % problem.group_size + 16 * set + Lane() / 4;
    return QueryPair(problem, batch, head, place, extent.places.end);
  };
  const int* list = ListOf(problem, batch, head, group);

  uint32_t queries[kOwn][kDim / 4];
  RunningSoftmax softmax[kOwn];
  float output[kOwn][kDim / 2] = {};
#pragma unroll
  for (int set = 0; set < kOwn; ++set) pair(set).Load(problem.query, queries[set]);

  // Entries are read a tile ahead of the copies that need them.
  WarpEntries<kKeys> entries;
  auto& stages = *reinterpret_cast<Stage<kDim>(*)[2]>(memory);
  const auto fill = [&](Stage<kDim>& stage, int entry) {
    stage.Gather(problem, batch, head, entries);
    if (entry + kKeys < extent.length) entries = WarpEntries<kKeys>(list + entry + kKeys);
  };
  if (extent.length > 0) {
    entries = WarpEntries<kKeys>(list);
    fill(stages[0], 0);
  }
  DoubleBuffered<kKeys>(stages, extent.length, fill, [&](const Stage<kDim>& stage, int entry) {
    float logits[kOwn][kKeys / 2] = {};
    uint32_t weights[kOwn][kKeys / 4];
    stage.keys.AddDotProducts(logits, InRegisters(queries));
#pragma unroll
    for (int set = 0; set < kOwn; ++set) {
      if (entry < extent.biased) AddBias(logits[set], BiasOf(problem, batch, head, group) + entry);
      softmax[set].Advance(logits[set], problem.scale * kLog2E);
      if (entry < extent.biased) softmax[set].CountTail(logits[set], extent.biased - entry);
      softmax[set].Rescale(output[set]);
      Pack(logits[set], weights[set]);
    }
    stage.values.AddWeightedSum(output, InRegisters(weights), 0);
  });
  if (problem.tail_gains != nullptr)
    AddSlope<kDim>(problem, batch, head, group, memory, softmax, queries, output);
#pragma unroll
  for (int set = 0; set < kOwn; ++set) softmax[set].Store(problem, pair(set), output[set]);
}

}  // namespace

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream) {
  const int queries = std::min(problem.group_size, kMaxBlockQueries);
  const dim3 blocks(problem.groups * (problem.group_size / queries), problem.heads, problem.batch);
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return Launch(ForwardKernel<kDim>, blocks, 2 * queries / kSets<kDim>, 2 * sizeof(Stage<kDim>),
                  stream, problem);
  });
}

}  // namespace dsv::kernels::cuda::portable
