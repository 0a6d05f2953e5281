// The tail's first-order term, which kernels/sparse_attention.h defines. These kernels serve every
// architecture. The forward kernels apply the slope themselves.
//
// - SlopeKernel makes each query segment's slope from its sample of keys.
// - QueryGradientKernel goes through the queries. It starts their gradient, and finds the slope's
//   gradient and how far the term shifts the gradient of the tail's weights.
// - SampleGradientKernel passes the slope's gradient on to the sampled keys and values.

#include <algorithm>

#include "kernels/cuda/half_sums.cuh"
#include "kernels/cuda/portable/tiles.cuh"

namespace dsv::kernels::cuda {
namespace {

using portable::InRegisters;
using portable::Tile;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// The kernels that read the sample take this many of the slope's channels in a block.
constexpr int kSide = 32;

DSV_DEVICE int Warp() { return threadIdx.x / 32; }

// The sampled keys of one query segment, in the block's head.
class Sample {
 public:
  DSV_DEVICE Sample(const AttentionProblem& problem, int segment)
      : problem_(problem),
        segment_(problem.segments[segment]),
        stride_(SlopeStride(segment_.keys, segment_.own_segment.size())) {}

  DSV_DEVICE int size() const { return CeilDiv(segment_.keys, stride_); }

  // The slope is this times the sum of the sample's outer products.
  DSV_DEVICE float Factor() const {
    return GainsOf(problem_, blockIdx.z, blockIdx.y, segment_.index).slope * problem_.scale /
           size();
  }

  // Returns the list entries of a sampled key and of its run's mean. Past the sample's end they are
  // the same, so that their rows' difference is zero.
  DSV_DEVICE int2 operator[](int index) const {
    if (index >= size()) return {problem_.keys, problem_.keys};
    int at = index * stride_, span = 0;
    while (at >= segment_.spans[span].keys.size()) at -= segment_.spans[span++].keys.size();
    const int key = segment_.spans[span].keys.begin + at;
    return {key, problem_.keys +
                     problem_.runs.Holding(KeyPlaces(problem_, blockIdx.z, blockIdx.y)[key])};
  }

 private:
  const AttentionProblem& problem_;
  const QuerySegment& segment_;
  const int stride_;
};

// Returns 16 bytes of a sampled row less the same bytes of its run's mean.
DSV_DEVICE uint4 Residual(const EntryRows& rows, int2 entries, int byte) {
  uint4 own = __ldg(reinterpret_cast<const uint4*>(rows.At(entries.x, byte)));
  const uint4 mean = __ldg(reinterpret_cast<const uint4*>(rows.At(entries.y, byte)));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<__nv_bfloat162*>(&own)[i] -= reinterpret_cast<const __nv_bfloat162*>(&mean)[i];
  return own;
}

// A block computes a square of the slope. Its warps share out the sample, and then add up their
// results in a fixed order, so that the output is deterministic.
__global__ void __launch_bounds__(kThreads)
    SlopeKernel(const __grid_constant__ AttentionProblem problem) {
  __shared__ union {
    Tile<32, kSide> residuals[kWarps][2];
    float4 sums[kWarps][kWarps][32];
  } shared;
  const int batch = blockIdx.z, head = blockIdx.y, sides = problem.dim / kSide;
  const int segment = blockIdx.x / (sides * sides), square = blockIdx.x % (sides * sides);
  const int channels[2] = {square / sides * kSide, square % sides * kSide};
  const EntryRows rows[2] = {EntryRows::OfKeys(problem, batch, head),
                             EntryRows::OfValues(problem, batch, head)};
  const Sample sample(problem, segment);

  auto& tiles = shared.residuals[Warp()];
  float sum[2][kSide / 2] = {};
  for (int first = 32 * Warp(); first < sample.size(); first += kThreads) {
    const int2 own = sample[first + Lane()];
#pragma unroll
    for (int row = Lane() / 4; row < 32; row += 8) {
      const int2 entries = {__shfl_sync(kAllLanes, own.x, row), __shfl_sync(kAllLanes, own.y, row)};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        tiles[side].PieceAt(row, 8 * QuadLane()) =
            Residual(rows[side], entries, 2 * channels[side] + 16 * QuadLane());
      }
    }
    __syncwarp();
    tiles[1].AddWeightedSum(sum, tiles[0].Transposed(), 0);
    __syncwarp();
  }

  __syncthreads();
#pragma unroll
  for (int part = 0; part < kWarps; ++part) {
    const float* four = sum[part / 4] + part % 4 * 4;
    shared.sums[part][Warp()][Lane()] = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();
  float4 total = {};
  for (int warp = 0; warp < kWarps; ++warp) {
    const float4 four = shared.sums[Warp()][warp][Lane()];
    total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
  }
  const float factor = sample.Factor();
  const int row = segment * problem.dim + channels[0] + Warp() / 4 * 16 + Lane() / 4;
  const auto store = [&](int to, float low, float high) {
    reinterpret_cast<uint32_t*>(
        RowOf(problem.slopes, batch, head, to))[channels[1] / 2 + Warp() % 4 * 4 + QuadLane()] =
        PackPair(factor * low, factor * high);
  };
  store(row, total.x, total.y);
  store(row + 8, total.z, total.w);
}

DSV_DEVICE float* SlopeGradientOf(const AttentionProblem& problem, const GradientBuffers& gradients,
                                  int segment) {
  return gradients.slopes +
         (HeadIndex(problem, blockIdx.z, blockIdx.y) * problem.segments.count + segment) *
             problem.dim * problem.dim;
}

// A block takes a strip of the queries' channels, which are some rows of the slope, for up to
// kPlaces queries. It goes through them in chunks of 16 for each warp.
template <int kDim>
class QueryGradient {
 public:
  static constexpr int kStrip = kDim == 64 || kDim == 128 ? 64 : 32;
  static constexpr int kPlaces = 1024;

  // Takes some places of one segment.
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
      // Rows past the end repeat the last query. Their tail's share is zero.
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
    float* own = SlopeGradientOf(problem, gradients, segment) +
                 (first_channel + Lane() / 4) * kDim + kWarpChannels * Warp() + 2 * QuadLane();
#pragma unroll
    for (int i = 0; i < kStrip / 16 * kWarpChannels / 2; ++i) {
      const int set = i / (kWarpChannels / 2), at = i % (kWarpChannels / 2);
      atomicAdd(own + (16 * set + at / 2 % 2 * 8) * kDim + at / 4 * 8 + at % 2, sums[set][at]);
    }
  }

 private:
  static constexpr int kChunk = 16 * kWarps;
  // Each warp sums this many columns of the slope's gradient, so small heads leave some idle.
  static constexpr int kWarpChannels = kDim > 128 ? 32 : 16;

  static DSV_DEVICE bool HasChannels() { return kWarpChannels * Warp() < kDim; }

  // Two threads start a query of the next chunk on its way to L2.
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

  // The whole block must call this, and its tiles are complete afterwards.
  DSV_DEVICE void TakeOwnQueries(const AttentionProblem& problem, const GradientBuffers& gradients,
                                 const QueryPair& pair, int first_channel) {
    const auto strip_of = [&](Rows rows) {
      rows.data += 2 * first_channel;
      return rows;
    };
    float shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float tail = pair.Read(problem, problem.tail_log_sum_exp, half, -kInfinity);
      const float whole = pair.Read(problem, problem.log_sum_exp, half, 0);
      shares[half] = tail == -kInfinity ? 0 : __expf(tail - whole);
    }
    uint32_t queries[kStrip / 4], weighted[kStrip / 4];
    pair.Load(strip_of(problem.query), queries);
    ScaleRows(queries, {shares[0], shares[1]}, weighted);
    weighted_.Store(16 * Warp(), weighted);
    WaitForCopies();
    __syncthreads();

    float products[1][kStrip / 2] = {}, query_values[kStrip / 2], shifts[2] = {};
    slope_.AddDotProducts(products, upstream_.RowsFrom(16 * Warp()));
    pair.Store(strip_of(gradients.query), products[0],
               {shares[0] / problem.scale, shares[1] / problem.scale});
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
  Tile<kChunk, kStrip> weighted_;  // The queries, times their tail's share.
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

// Adds a lane's part of one row, kSide channels wide, to the sums at `to`.
template <typename Sum>
DSV_DEVICE void AddRow(char* to, const float (&values)[kSide / 2], int half, float scale) {
#pragma unroll
  for (int piece = 0; piece < sizeof(Sum) / 2; ++piece) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = WordOfSum<Sum>(values + 8 * piece + 2 * half, i, scale);
    AddWords<Sum>(to + 64 * piece + 16 * QuadLane(), words);
  }
}

// The number of blocks that share out a sample in SampleGradientKernel.
constexpr int kSampleParts = 4;

// A block takes kSide channels of either the keys' or the values' gradient. A key's gradient is its
// value's residual times the slope's gradient, and a value's is its key's residual times that. The
// run's mean gets the opposite.
template <int kDim>
__global__ void __launch_bounds__(kThreads)
    SampleGradientKernel(const __grid_constant__ AttentionProblem problem,
                         const __grid_constant__ GradientBuffers gradients) {
  __shared__ Tile<kSide, kDim> matrix;
  constexpr int kStrips = 2 * kDim / kSide;
  const int batch = blockIdx.z, head = blockIdx.y, segment = blockIdx.x / (kSampleParts * kStrips);
  // As in a row of the sums, the keys' channels come first.
  const int column = blockIdx.x % kStrips * kSide, channel = column % kDim;
  const bool of_keys = column < kDim;
  const Sample sample(problem, segment);
  const int start = blockIdx.x / kStrips % kSampleParts * 16 * kWarps;
  if (start >= sample.size()) return;

  const float* gradient = SlopeGradientOf(problem, gradients, segment);
  const float factor = sample.Factor() / (of_keys ? problem.scale : 1);
  for (int at = threadIdx.x; at < kSide * kDim; at += kThreads) {
    const int row = of_keys ? at / kDim : at % kSide, other = of_keys ? at % kDim : at / kSide;
    matrix.ElementAt(row, other) =
        factor * gradient[of_keys ? (channel + row) * kDim + other : other * kDim + channel + row];
  }
  __syncthreads();

  const EntryRows rows =
      of_keys ? EntryRows::OfValues(problem, batch, head) : EntryRows::OfKeys(problem, batch, head);
  const SumScales scales = SumScales::Of(problem, gradients, batch, head);
  const auto add = [&](int entry, const float(&values)[kSide / 2], int half) {
    char* to = SumsOf(problem, gradients, batch, head) +
               (int64_t{entry} * 2 * kDim + column) * gradients.SumBytes();
    if (gradients.bounds == nullptr) return AddRow<float>(to, values, half, 1);
    AddRow<__half>(to, values, half, of_keys ? scales.key : scales.value);
  };
  for (int first = start + 16 * Warp(); first < sample.size();
       first += kSampleParts * 16 * kWarps) {
    const int2 entries[2] = {sample[first + Lane() / 4], sample[first + Lane() / 4 + 8]};
    uint32_t residuals[1][kDim / 4];
    LoadFragment(residuals[0], [&](int half, int piece) {
      return Residual(rows, entries[half], 64 * piece + 16 * QuadLane());
    });
    float result[1][kSide / 2] = {}, opposite[kSide / 2];
    matrix.AddDotProducts(result, InRegisters(residuals));
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) opposite[i] = -result[0][i];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (entries[half].x == entries[half].y) continue;
      add(entries[half].x, result[0], half);
      add(entries[half].y, opposite, half);
    }
  }
}

}  // namespace

cudaError_t FindSlopes(const AttentionProblem& problem, cudaStream_t stream) {
  const int sides = problem.dim / kSide;
  return Launch(SlopeKernel,
                dim3(problem.segments.count * sides * sides, problem.heads, problem.batch),
                kThreads, 0, stream, problem);
}

cudaError_t StartSlopeGradients(const AttentionProblem& problem, const GradientBuffers& gradients,
                                cudaStream_t stream) {
  return portable::WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    using Pass = QueryGradient<kDim>;
    const auto launch = [&](auto kernel, int blocks, size_t shared_bytes) {
      return Launch(kernel, dim3(blocks, problem.heads, problem.batch), kThreads, shared_bytes,
                    stream, problem, gradients);
    };
    const int stretches = CeilDiv(problem.groups, Pass::kPlaces / problem.group_size);
    const cudaError_t status =
        launch(QueryGradientKernel<kDim>, stretches * (kDim / Pass::kStrip), sizeof(Pass));
    if (status != cudaSuccess) return status;
    return launch(SampleGradientKernel<kDim>,
                  problem.segments.count * kSampleParts * (2 * kDim / kSide), 0);
  });
}

}  // namespace dsv::kernels::cuda
