// The forward pass and the queries' gradient. A block takes up to 128 queries of one group, 16 to a
// warp and held in its registers, and streams the group's list past them.

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/portable/tiles.cuh"

namespace dsv::kernels::cuda::portable {
namespace {

constexpr int kMaxBlockQueries = 128;

template <int kDim>
constexpr int kTileKeys = kDim > 128 ? 32 : 64;

template <int kDim>
using Stage = KeyValueTile<kTileKeys<kDim>, kDim>;

DSV_DEVICE int FirstPlace() {
  return blockIdx.x * (blockDim.x / 2) + threadIdx.x / 32 * 16 + Lane() / 4;
}

DSV_DEVICE QueryPair QueriesOf(const AttentionProblem& problem) {
  return {problem, static_cast<int>(blockIdx.z % problem.batch),
          problem.heads_longest_first[blockIdx.y], FirstPlace()};
}

// Calls use(stage, logits) for each tile of the list.
template <int kDim, typename Use>
DSV_DEVICE void ForEachTile(const AttentionProblem& problem, const QueryPair& pair,
                            const Use& use) {
  extern __shared__ __align__(16) char memory[];
  const int group = blockIdx.x * (blockDim.x / 2) / problem.group_size;
  const ListExtent extent =
      problem.lists.extents[GroupIndex(problem, pair.batch, pair.head, group)];
  const int* list = ListOf(problem, pair.batch, pair.head, group);
  uint32_t queries[kDim / 4];
  pair.Load(problem.query, queries);

  // Entries are read a tile ahead of the copies that need them.
  WarpEntries<kTileKeys<kDim>> entries;
  if (extent.length > 0) entries = WarpEntries<kTileKeys<kDim>>(list);
  DoubleBuffered<kTileKeys<kDim>>(
      *reinterpret_cast<Stage<kDim>(*)[2]>(memory), extent.length,
      [&](Stage<kDim>& stage, int entry) {
        stage.Gather(problem, pair.batch, pair.head, entries);
        if (entry + kTileKeys<kDim> < extent.length)
          entries = WarpEntries<kTileKeys<kDim>>(list + entry + kTileKeys<kDim>);
      },
      [&](const Stage<kDim>& stage, int entry) {
        float logits[kTileKeys<kDim> / 2] = {};
        stage.keys.AddDotProducts(logits, InRegisters(queries));
        if (entry < extent.biased)
          AddBias(logits, BiasOf(problem, pair.batch, pair.head, group) + entry);
        use(stage, logits);
      });
}

template <int kDim>
__global__ void __launch_bounds__(2 * kMaxBlockQueries)
    ForwardKernel(const __grid_constant__ AttentionProblem problem) {
  const QueryPair pair = QueriesOf(problem);
  RunningSoftmax softmax(problem.scale);
  float output[kDim / 2] = {};
  ForEachTile<kDim>(problem, pair, [&](const Stage<kDim>& stage, auto& logits) {
    softmax.Advance(logits);
    softmax.Rescale(output);
    stage.values.AddWeightedSum(output, logits, 0);
  });
  softmax.Store(problem, pair, output);
}

template <int kDim>
__global__ void __launch_bounds__(2 * kMaxBlockQueries)
    QueryGradientKernel(const __grid_constant__ AttentionProblem problem,
                        const __grid_constant__ GradientBuffers gradients) {
  const QueryPair pair = QueriesOf(problem);
  const int first_channel = blockIdx.z / problem.batch * kResultChannels<kDim>;
  const auto statistics = QueryStatistics::Of<kDim>(problem, gradients, pair);
  const int64_t row =
      GroupIndex(problem, pair.batch, pair.head, 0) * problem.group_size + FirstPlace();
  if (QuadLane() == 0) {
    for (int half = 0; half < 2; ++half) {
      gradients.logit_offset[row + 8 * half] = statistics.logit_offset[half];
      gradients.delta[row + 8 * half] = statistics.delta[half];
    }
  }
  uint32_t upstream[kDim / 4];
  pair.Load(gradients.output, upstream);
  float result[kResultChannels<kDim> / 2] = {};
  ForEachTile<kDim>(problem, pair, [&](const Stage<kDim>& stage, auto& logits) {
    float gradient[kTileKeys<kDim> / 2] = {};
    stage.values.AddDotProducts(gradient, InRegisters(upstream));
    statistics.ToProbabilities(logits, problem.scale * kLog2E);
    statistics.ToLogitGradient(gradient, logits);
    stage.keys.AddWeightedSum(result, gradient, first_channel);
  });
  Rows part = gradients.query;
  part.data += 2 * first_channel;
  pair.Store(part, result, {problem.scale, problem.scale});
}

template <int kDim, typename Kernel, typename... Arguments>
cudaError_t LaunchOverQueries(Kernel kernel, int parts, cudaStream_t stream,
                              const AttentionProblem& problem, const Arguments&... arguments) {
  const int queries = std::min(problem.group_size, kMaxBlockQueries);
  return Launch(
      kernel,
      dim3(problem.groups * (problem.group_size / queries), problem.heads, problem.batch * parts),
      2 * queries, 2 * sizeof(Stage<kDim>), stream, problem, arguments...);
}

}  // namespace

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream) {
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return LaunchOverQueries<kDim>(ForwardKernel<kDim>, 1, stream, problem);
  });
}

cudaError_t QueryGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                          cudaStream_t stream) {
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return LaunchOverQueries<kDim>(QueryGradientKernel<kDim>, kDim / kResultChannels<kDim>, stream,
                                   problem, gradients);
  });
}

}  // namespace dsv::kernels::cuda::portable
