// Computes the tail's slope, the correction matrix that kernels/sparse_attention.h defines, on
// every architecture. The attention kernels apply the slope and compute its gradient. A residual is
// a key or value minus the mean of its run of 64 keys.
//
// - SlopeKernel computes each query segment's slope from a sample of the keys.
// - SampleGradientKernel backpropagates the slope's gradient to the sampled keys and values.

#include "kernels/cuda/half_sums.cuh"
#include "kernels/cuda/portable/tiles.cuh"

namespace dsv::kernels::cuda {
namespace {

using portable::InRegisters;
using portable::Tile;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// A block of either kernel handles this many of the slope's channels.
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

  // Returns the list entries of a sampled key and of its run's mean. Past the sample's end, both
  // are one mean, so that their difference is zero. That must be a visible run's mean, because a
  // hidden one could hold NaN.
  DSV_DEVICE int2 operator[](int index) const {
    int at = min(index, size() - 1) * stride_, span = 0;
    while (at >= segment_.spans[span].keys.size()) at -= segment_.spans[span++].keys.size();
    const int key = segment_.spans[span].keys.begin + at;
    const int mean =
        problem_.keys + problem_.runs.Holding(KeyPlaces(problem_, blockIdx.z, blockIdx.y)[key]);
    return {index < size() ? key : mean, mean};
  }

 private:
  const AttentionProblem& problem_;
  const QuerySegment& segment_;
  const int stride_;
};

// Returns 16 bytes of a sampled row's residual.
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

// A block computes kSide channels of the keys' or the values' gradient. A key's gradient is its
// value's residual times the slope's gradient. A value's gradient is its key's residual times the
// slope's gradient. The run's mean receives the same gradients, negated.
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

  const float* gradient = SlopeGradientOf(problem, gradients, batch, head, segment);
  const float factor = sample.Factor() / (of_keys ? problem.scale : 1);
  for (int at = threadIdx.x; at < kSide * kDim; at += kThreads) {
    const int row = of_keys ? at / kDim : at % kSide, other = of_keys ? at % kDim : at / kSide;
    matrix.ElementAt(row, other) =
        factor * gradient[of_keys ? SlopeGradientIndex(kDim, channel + row, other)
                                  : SlopeGradientIndex(kDim, other, channel + row)];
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

cudaError_t FinishSlopeGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                                cudaStream_t stream) {
  return portable::WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const int blocks = problem.segments.count * kSampleParts * (2 * kDim / kSide);
    return Launch(SampleGradientKernel<kDim>, dim3(blocks, problem.heads, problem.batch), kThreads,
                  0, stream, problem, gradients);
  });
}

}  // namespace dsv::kernels::cuda
