// The keys' and values' gradients. A block takes 64 entries of one group's list, 16 to a warp,
// streams the group's queries past them, and adds its results to the global sums once.

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/portable/tiles.cuh"

namespace dsv::kernels::cuda::portable {
namespace {

constexpr int kTileKeys = 64;
constexpr int kThreads = 2 * kTileKeys;

// QueryStatistics' two steps, for tiles whose rows are keys and whose columns are queries. They
// leave out the bias, which is then a factor of a whole row: KeyPair applies it.
template <int kSize>
DSV_DEVICE void ToTransposedProbabilities(float (&logits)[kSize], float to_base2,
                                          const float* logit_offset) {
#pragma unroll
  for (int j = 0; j < kSize / 4; ++j) {
    const float2 pair = reinterpret_cast<const float2*>(logit_offset)[4 * j + QuadLane()];
#pragma unroll
    for (int i = 4 * j; i < 4 * j + 4; ++i)
      logits[i] = Exp2(fmaf(logits[i], to_base2, i % 2 ? pair.y : pair.x));
  }
}

template <int kSize>
DSV_DEVICE void ToTransposedLogitGradient(float (&gradient)[kSize],
                                          const float (&probabilities)[kSize], const float* delta) {
#pragma unroll
  for (int j = 0; j < kSize / 4; ++j) {
    const float2 pair = reinterpret_cast<const float2*>(delta)[4 * j + QuadLane()];
#pragma unroll
    for (int i = 4 * j; i < 4 * j + 4; ++i)
      gradient[i] = probabilities[i] * (gradient[i] - (i % 2 ? pair.y : pair.x));
  }
}

// This lane's two list entries, `at` and 8 further, as rows of GradientBuffers::sums.
struct KeyPair {
  int entry[2];
  float bias[2];

  DSV_DEVICE KeyPair(const int* list, const float* list_bias, int biased, int at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      entry[half] = list[at + 8 * half];
      bias[half] = at < biased ? list_bias[at + 8 * half] : 0;
    }
  }

  // A lane's four values of each 16 channels stay together, so that one instruction adds them;
  // FinishGradients puts them in order.
  template <int kDim, int kSize>
  DSV_DEVICE void Add(float* head_sums, float scale, const float (&key_sums)[kSize],
                      const float (&value_sums)[kSize]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = Exp2(bias[half] * scale * kLog2E);
      // A row that was computed without its bias of -inf may hold anything.
      if (factor == 0) continue;
      float* row = head_sums + int64_t{entry[half]} * 2 * kDim + 4 * QuadLane();
      const auto add = [&](float* to, const float* four) {
        AddFour(to, {four[0] * factor, four[1] * factor, four[4] * factor, four[5] * factor});
      };
#pragma unroll
      for (int j = 0; j < kSize / 8; ++j) add(row + 16 * j, key_sums + 8 * j + 2 * half);
#pragma unroll
      for (int j = 0; j < kSize / 8; ++j) add(row + kDim + 16 * j, value_sums + 8 * j + 2 * half);
    }
  }
};

template <int kDim>
struct Shared {
  static constexpr int kChunkQueries = kDim > 128 ? 16 : 32;
  struct Chunk {
    Tile<kChunkQueries, kDim> queries, upstream;
  };

  KeyValueTile<kTileKeys, kDim> tile;
  Chunk chunks[2];
};

template <int kDim>
__global__ void __launch_bounds__(kThreads)
    KeyValueGradientKernel(const __grid_constant__ AttentionProblem problem,
                           const __grid_constant__ GradientBuffers gradients, int tiles) {
  using Chunk = typename Shared<kDim>::Chunk;
  constexpr int kChunkQueries = Shared<kDim>::kChunkQueries;
  static_assert(sizeof(Shared<kDim>) <= 99 * 1024);
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);

  const int entry = blockIdx.x % tiles * kTileKeys, group = blockIdx.x / tiles;
  const int head = blockIdx.y, batch = blockIdx.z % problem.batch;
  const int first_channel = blockIdx.z / problem.batch * kResultChannels<kDim>;
  const int64_t index = GroupIndex(problem, batch, head, group);
  const ListExtent extent = problem.lists.extents[index];
  if (entry >= extent.length) return;

  const int* list = ListOf(problem, batch, head, group);
  shared.tile.Gather(problem, batch, head, WarpEntries<kTileKeys>(list + entry));
  const KeyPair pair(list, BiasOf(problem, batch, head, group), extent.biased,
                     entry + threadIdx.x / 32 * 16 + Lane() / 4);

  const int first_query = group * problem.group_size;
  float key_sums[kResultChannels<kDim> / 2] = {}, value_sums[kResultChannels<kDim> / 2] = {};
  DoubleBuffered<kChunkQueries>(
      shared.chunks, min(problem.group_size, problem.queries - first_query),
      [&](Chunk& chunk, int query) {
        // Rows past the last query repeat it; their probabilities are zero.
        const auto row_of = [&](int row) {
          return QueryOrder(problem, batch,
                            head)[min(first_query + query + row, problem.queries - 1)];
        };
        chunk.queries.Fill([&](int row, int byte) {
          return RowOf(problem.query, batch, head, row_of(row)) + byte;
        });
        chunk.upstream.Fill([&](int row, int byte) {
          return RowOf(gradients.output, batch, head, row_of(row)) + byte;
        });
      },
      [&](const Chunk& chunk, int query) {
        const int64_t statistics = index * problem.group_size + query;
        float logits[kChunkQueries / 2] = {}, gradient[kChunkQueries / 2] = {};
        chunk.queries.AddDotProducts(logits, shared.tile.keys.WarpRows());
        chunk.upstream.AddDotProducts(gradient, shared.tile.values.WarpRows());
        ToTransposedProbabilities(logits, problem.scale * kLog2E,
                                  gradients.logit_offset + statistics);
        ToTransposedLogitGradient(gradient, logits, gradients.delta + statistics);
        chunk.upstream.AddWeightedSum(value_sums, logits, first_channel);
        chunk.queries.AddWeightedSum(key_sums, gradient, first_channel);
      });
  pair.Add<kDim>(SumsOf(problem, gradients, batch, head) + first_channel, problem.scale, key_sums,
                 value_sums);
}

}  // namespace

cudaError_t KeyValueGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                             cudaStream_t stream) {
  const int tiles = std::max(1, problem.lists.stride[problem.heads_longest_first[0]] / kTileKeys);
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return Launch(
        KeyValueGradientKernel<kDim>,
        dim3(tiles * problem.groups, problem.heads, problem.batch * (kDim / kResultChannels<kDim>)),
        kThreads, sizeof(Shared<kDim>), stream, problem, gradients, tiles);
  });
}

}  // namespace dsv::kernels::cuda::portable
