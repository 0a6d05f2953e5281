// Backpropagates through the tail's slope, a correction matrix (see kernels/sparse_attention.h).
// Before the portable backward kernel runs, this computes the slope's part of the queries'
// gradient, the slope's own gradient, and its part of the tail weights' gradient.

#include <algorithm>

#include "kernels/cuda/portable/tiles.cuh"

namespace dsv::kernels::cuda::portable {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

DSV_DEVICE int Warp() { return threadIdx.x / 32; }

// A block handles up to kPlaces queries and a strip of their channels, which correspond to rows of
// the slope. It processes the queries in chunks, with 16 for each warp.
template <int kDim>
class QueryGradient {
 public:
  static constexpr int kStrip = kDim == 64 || kDim == 128 ? 64 : 32;
  static constexpr int kPlaces = 1024;

  // Processes a range of queries that lie in one segment, and so share a slope.
  DSV_DEVICE void Run(const AttentionProblem& problem, const GradientBuffers& gradients,
                      int segment, Range places, int first_channel) {
    const int batch = blockIdx.z, head = blockIdx.y;
    const RowOrder order = QueryOrder(problem, batch, head);
    float sums[kStrip / 16][kWarpChannels / 2] = {};
    __syncthreads();
    slope_.Fill(kThreads, [&](int row, int byte) {
      return RowOf(problem.slopes, batch, head, segment * kDim + first_channel + row) + byte;
    });
    for (int first = places.begin; first < places.end; first += kChunk) {
      // Rows past the end repeat the last query, with zero attention to the tail.
      upstream_.Fill(kThreads, [&](int row, int byte) {
        return RowOf(gradients.output, batch, head, order[min(first + row, places.end - 1)]) + byte;
      });
      if (const int place = first + kChunk + threadIdx.x / 2; place < places.end) {
        Prefetch(problem, gradients, order[place], first_channel);
      }
      TakeOwnQueries(problem, gradients,
                     {problem, batch, head, first + 16 * Warp() + Lane() / 4, places.end},
                     first_channel);
      if (HasChannels())
        upstream_.AddWeightedSum(sums, weighted_.Transposed(), kWarpChannels * Warp());
      __syncthreads();
    }
    if (!HasChannels()) return;
#pragma unroll
    for (int set = 0; set < kStrip / 16; ++set) {
      AddToSlopeGradient(SlopeGradientOf(problem, gradients, batch, head, segment), kDim,
                         first_channel + 16 * set, kWarpChannels * Warp(), sums[set]);
    }
  }

 private:
  static constexpr int kChunk = 16 * kWarps;
  // Each warp sums this many columns of the slope's gradient, so small heads leave some idle.
  static constexpr int kWarpChannels = kDim > 128 ? 32 : 16;

  static DSV_DEVICE bool HasChannels() { return kWarpChannels * Warp() < kDim; }

  // Prefetches the next chunk to L2, with two threads for each query.
  static DSV_DEVICE void Prefetch(const AttentionProblem& problem, const GradientBuffers& gradients,
                                  int row, int first_channel) {
    const int batch = blockIdx.z, head = blockIdx.y;
    if (threadIdx.x % 2) {
      PrefetchToL2(RowOf(problem.query, batch, head, row) + 2 * first_channel);
      return;
    }
    for (int byte = 0; byte < 2 * kDim; byte += 128)
      PrefetchToL2(RowOf(gradients.output, batch, head, row) + byte);
  }

  // The whole block must call this. The block's tiles are complete when it returns.
  DSV_DEVICE void TakeOwnQueries(const AttentionProblem& problem, const GradientBuffers& gradients,
                                 const QueryPair& pair, int first_channel) {
    const auto strip_of = [&](Rows rows) {
      rows.data += 2 * first_channel;
      return rows;
    };
    const float2 shares = pair.TailShares(problem);
    uint32_t queries[kStrip / 4], weighted[kStrip / 4];
    pair.Load(strip_of(problem.query), queries);
    ScaleRows(queries, shares, weighted);
    weighted_.Store(16 * Warp(), weighted);
    WaitForCopies();
    __syncthreads();

    float products[1][kStrip / 2] = {}, query_values[kStrip / 2], shifts[2] = {};
    slope_.AddDotProducts(products, upstream_.RowsFrom(16 * Warp()));
    pair.Store(strip_of(gradients.query), products[0],
               {shares.x / problem.scale, shares.y / problem.scale});
    Unpack(queries, query_values);
#pragma unroll
    for (int i = 0; i < kStrip / 2; ++i) shifts[i / 2 % 2] += products[0][i] * query_values[i];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shift = QuadSum(shifts[half]);
      if (QuadLane() == 0 && pair.Valid(half))
        atomicAdd(gradients.tail_shifts + pair.Index(problem, half), shift);
    }
  }

  Tile<kStrip, kDim> slope_;
  Tile<kChunk, kDim> upstream_;
  Tile<kChunk, kStrip> weighted_;  // Each query times the share of its attention on the tail.
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    QueryGradientKernel(const __grid_constant__ AttentionProblem problem,
                        const __grid_constant__ GradientBuffers gradients) {
  using Pass = QueryGradient<kDim>;
  static_assert(sizeof(Pass) <= 99 * 1024);
  extern __shared__ __align__(16) char memory[];
  constexpr int kStrips = kDim / Pass::kStrip;
  const int groups = Pass::kPlaces / problem.group_size;
  int group = blockIdx.x / kStrips * groups;
  for (const int end = min(problem.groups, group + groups); group < end;) {
    const QuerySegment& segment = SegmentOf(problem, group);
    const Range places = {segment.PlacesOf(group, problem.group_size).begin,
                          segment.PlacesOf(end - 1, problem.group_size).end};
    reinterpret_cast<Pass*>(memory)->Run(problem, gradients, segment.index, places,
                                         blockIdx.x % kStrips * Pass::kStrip);
    group += CeilDiv(places.size(), problem.group_size);
  }
}

}  // namespace

cudaError_t StartSlopeGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                               cudaStream_t stream) {
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    using Pass = QueryGradient<kDim>;
    const int stretches = CeilDiv(problem.groups, Pass::kPlaces / problem.group_size);
    return Launch(QueryGradientKernel<kDim>,
                  dim3(stretches * (kDim / Pass::kStrip), problem.heads, problem.batch), kThreads,
                  sizeof(Pass), stream, problem, gradients);
  });
}

}  // namespace dsv::kernels::cuda::portable
