// Sparse attention's backward pass, in five matrix products; cuda/attention.h defines the terms. A
// block takes a few tiles of one group's list in turn, 16 entries to a warp, and streams the
// group's queries past each tile in chunks.
//
// The keys' and values' gradients stay in registers, and are added to the global sums after each
// tile. The logits' gradient passes through shared memory, so that one chunk later each warp can
// compute 16 channels of the queries' gradient, which it adds to global sums at once. Two small
// kernels initialize the queries' sums beforehand, and convert them to bf16 afterwards.
//
// With a head dimension of 128, a thread uses 128 registers for the two gradients, 32 for values,
// and 32 for logits and their gradient. With a head dimension of 256, two warps share each 16
// entries, and each takes half of the channels.

#include <algorithm>

#include "kernels/cuda/portable/tiles.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda::portable {
namespace {

constexpr int kWarps = 8;
// A block of either small kernel handles this many queries, which is the smallest group size.
constexpr int kEdgePlaces = 32;

DSV_DEVICE int Warp() { return threadIdx.x / 32; }

DSV_DEVICE int64_t PlaceIndex(const AttentionProblem& problem, int batch, int head, int place) {
  return GroupIndex(problem, batch, head, 0) * problem.group_size + place;
}

// Returns this lane's first sum for the 16 queries from `index`. The lane's later sums are 32
// floats apart, so that each of the warp's atomic adds covers a whole cache line.
template <int kDim>
DSV_DEVICE float* QuerySums(const QueryScratch& scratch, int64_t index) {
  return scratch.sums + index * kDim + Lane();
}

template <int kDim>
class TileBackward {
 public:
  static constexpr int kParts = kDim > 128 ? 2 : 1;
  static constexpr int kKeys = 16 * kWarps / kParts;
  static constexpr int kQueries = 32 / kParts;
  static constexpr int kChannels = kDim / kParts;
  static constexpr int kResidentBlocks = kDim > 64 ? 1 : 2;
  // A block that is alone on its multiprocessor takes several tiles, so that loading one tile
  // overlaps the atomic adds of the previous tile.
  static constexpr int kTiles = kResidentBlocks > 1 ? 1 : 4;

  struct Chunk {
    Tile<kQueries, kDim> queries, upstream;
    alignas(16) float logit_offset[kQueries], delta[kQueries], tail_delta[kQueries];
  };
  struct Shared {
    Tile<kKeys, kDim> keys;
    Chunk chunks[2];
    Tile<kKeys, kQueries> logit_gradients[2];
  };
  static_assert(sizeof(Shared) <= 99 * 1024);

  DSV_DEVICE TileBackward(const AttentionProblem& problem, const GradientBuffers& gradients,
                          const QueryScratch& scratch, Shared& shared, int group, Range places)
      : problem_(problem),
        gradients_(gradients),
        scratch_(scratch),
        shared_(shared),
        places_(places),
        group_(group) {}

  DSV_DEVICE void Run(int first_entry, int end, int biased) {
    const int count = places_.size();
    const int last_chunk = (count - 1) / kQueries * kQueries;
    int rows = RowsOfChunk(0);
    const auto fill = [&](Chunk& chunk, int query) {
      Fill(chunk, query, rows);
      rows = RowsOfChunk(kTiles > 1 && query == last_chunk ? 0 : query + kQueries);
    };
    LoadTile(first_entry, biased);
    fill(shared_.chunks[0], 0);
#pragma unroll 1
    for (int entry = first_entry; entry < end; entry += kKeys) {
      const int next = entry + kKeys;
      if (kTiles > 1 && next < end) PrefetchToL1(List() + next + threadIdx.x % kKeys);
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) key_sums_[0][i] = value_sums_[0][i] = 0;
      DoubleBuffered<kQueries>(shared_.chunks, count, fill, [&](const Chunk& chunk, int query) {
        if (query > 0) AddQueryGradient(query - kQueries);
        AddKeyAndValueGradients(chunk, query);
      });
      __syncthreads();
      const int targets[2] = {Target(entry, 0), Target(entry, 1)};
      if (kTiles == 1 || next == end) {
        AddToSums(targets);
        return AddQueryGradient(last_chunk);
      }
      AddQueryGradient(last_chunk);
      __syncthreads();
      // These loads would otherwise queue behind the adds.
      LoadTile(next, biased);
      fill(shared_.chunks[0], 0);
      AddToSums(targets);
    }
  }

 private:
  static DSV_DEVICE int FirstKey() { return Warp() / kParts * 16; }
  static DSV_DEVICE int FirstChannel() { return Warp() % kParts * kChannels; }
  DSV_DEVICE int64_t Index(int query) const {
    return PlaceIndex(problem_, batch_, head_, group_ * problem_.group_size + query);
  }
  DSV_DEVICE const int* List() const { return ListOf(problem_, batch_, head_, group_); }
  DSV_DEVICE auto& LogitGradient(int query) const {
    return shared_.logit_gradients[query / kQueries % 2];
  }

  // Returns the row of this lane's query in the chunk. Lanes past the last query repeat that query,
  // with probabilities of zero.
  DSV_DEVICE int RowsOfChunk(int query) const {
    const int place = min(places_.begin + query + Lane(), places_.end - 1);
    return QueryOrder(problem_, batch_, head_)[place];
  }

  // The row of the sums that a lane's entry adds to, or -1 if it only pads the list.
  DSV_DEVICE int Target(int entry, int half) const {
    if (bias_[half] == -kInfinity) return -1;
    return __ldg(List() + entry + FirstKey() + Lane() / 4 + 8 * half);
  }

  DSV_DEVICE void LoadTile(int entry, int biased) {
    const auto keys = EntryRows::OfKeys(problem_, batch_, head_);
    const auto values = EntryRows::OfValues(problem_, batch_, head_);
    const int* list = List() + entry;
    const int own = FirstKey() + Lane() / 4;
    const int entries[2] = {__ldg(list + own), __ldg(list + own + 8)};
    shared_.keys.Fill(32 * kWarps,
                      [&](int row, int byte) { return keys.At(__ldg(list + row), byte); });
    tail_rows_ = biased - entry - own;
    for (int half = 0; half < 2; ++half) {
      bias_[half] =
          entry < biased ? BiasOf(problem_, batch_, head_, group_)[entry + own + 8 * half] : 0;
    }
    LoadFragment(values_[0], [&](int half, int piece) {
      const char* from = values.At(entries[half], 64 * piece + 16 * QuadLane());
      return __ldg(reinterpret_cast<const uint4*>(from));
    });
  }

  DSV_DEVICE void Fill(Chunk& chunk, int query, int rows) const {
    const auto from = [&](const Rows& tensor) {
      return [&](int row, int byte) {
        return RowOf(tensor, batch_, head_, __shfl_sync(kAllLanes, rows, row)) + byte;
      };
    };
    chunk.queries.Fill(32 * kWarps, from(problem_.query));
    chunk.upstream.Fill(32 * kWarps, from(gradients_.output));
    if (const int at = 4 * threadIdx.x; at < kQueries) {
      Copy16(SharedAddress(chunk.logit_offset + at), scratch_.logit_offset + Index(query + at));
      Copy16(SharedAddress(chunk.delta + at), scratch_.delta + Index(query + at));
      Copy16(SharedAddress(chunk.tail_delta + at), scratch_.tail_delta + Index(query + at));
    }
  }

  // In these products, the rows are keys and the columns are queries.
  DSV_DEVICE void AddKeyAndValueGradients(const Chunk& chunk, int query) {
    const auto of_column = [](const float* values, int i) {
      const float2 pair = reinterpret_cast<const float2*>(values)[i / 4 * 4 + QuadLane()];
      return i % 2 ? pair.y : pair.x;
    };
    float logits[1][kQueries / 2], gradient[1][kQueries / 2];
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) {
      logits[0][i] = bias_[i / 2 % 2];
      gradient[0][i] = -of_column(i / 2 % 2 * 8 < tail_rows_ ? chunk.tail_delta : chunk.delta, i);
    }
    chunk.queries.AddDotProducts(logits, shared_.keys.RowsFrom(FirstKey()));
    chunk.upstream.AddDotProducts(gradient, InRegisters(values_));
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) {
      logits[0][i] =
          Exp2(fmaf(logits[0][i], problem_.scale * kLog2E, of_column(chunk.logit_offset, i)));
      gradient[0][i] *= logits[0][i];
    }
    uint32_t probabilities[1][kQueries / 4], logit_gradient[1][kQueries / 4];
    Pack(logits[0], probabilities[0]);
    Pack(gradient[0], logit_gradient[0]);
    if (FirstChannel() == 0) LogitGradient(query).Store(FirstKey(), logit_gradient[0]);
    chunk.upstream.AddWeightedSum(value_sums_, InRegisters(probabilities), FirstChannel());
    chunk.queries.AddWeightedSum(key_sums_, InRegisters(logit_gradient), FirstChannel());
  }

  DSV_DEVICE void AddQueryGradient(int query) const {
    for (int channel = 16 * Warp(); channel < kDim; channel += 16 * kWarps) {
      float result[kQueries / 16][8] = {};
      shared_.keys.AddWeightedSum(result, LogitGradient(query).Transposed(), channel);
      float* sums = QuerySums<kDim>(scratch_, Index(query)) + 16 * channel;
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i)
        atomicAdd(sums + i / 8 * 16 * kDim + i % 8 * 32, result[i / 8][i % 8]);
    }
  }

  // A lane's four values of each 16 channels stay together, so that one instruction adds them;
  // FinishGradients puts them in order.
  DSV_DEVICE void AddToSums(const int (&targets)[2]) const {
    float* sums = reinterpret_cast<float*>(SumsOf(problem_, gradients_, batch_, head_)) +
                  FirstChannel() + 4 * QuadLane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (targets[half] < 0) continue;
      float* row = sums + int64_t{targets[half]} * 2 * kDim;
      const auto add = [&](float* to, const float(&from)[kChannels / 2]) {
#pragma unroll
        for (int j = 0; j < kChannels / 16; ++j) {
          const float* four = from + 8 * j + 2 * half;
          AddFour(to + 16 * j, {four[0], four[1], four[4], four[5]});
        }
      };
      add(row, key_sums_[0]);
      add(row + kDim, value_sums_[0]);
    }
  }

  const AttentionProblem& problem_;
  const GradientBuffers& gradients_;
  const QueryScratch& scratch_;
  Shared& shared_;
  const Range places_;
  const int group_, head_ = blockIdx.y, batch_ = blockIdx.z;
  float bias_[2];
  int tail_rows_;  // The number of tail entries at or after this lane's first entry.
  uint32_t values_[1][kDim / 4];
  float key_sums_[1][kChannels / 2], value_sums_[1][kChannels / 2];
};

template <int kDim>
__global__ void __launch_bounds__(32 * kWarps, TileBackward<kDim>::kResidentBlocks)
    BackwardKernel(const __grid_constant__ AttentionProblem problem,
                   const __grid_constant__ GradientBuffers gradients,
                   const __grid_constant__ QueryScratch scratch, int pieces) {
  using Pass = TileBackward<kDim>;
  extern __shared__ __align__(16) char memory[];
  constexpr int kPiece = Pass::kTiles * Pass::kKeys;
  const int group = blockIdx.x / pieces, entry = blockIdx.x % pieces * kPiece;
  const ListExtent extent = ExtentOf(problem, blockIdx.z, blockIdx.y, group);
  if (entry >= extent.length) return;
  Pass(problem, gradients, scratch, *reinterpret_cast<typename Pass::Shared*>(memory), group,
       extent.places)
      .Run(entry, min(entry + kPiece, extent.length), extent.biased);
}

// The 16 queries that one warp handles in SetUpQueriesKernel and FinishQueriesKernel.
struct EdgeWarp {
  QueryPair pair;
  int64_t index;

  static DSV_DEVICE EdgeWarp Own(const AttentionProblem& problem) {
    const int batch = blockIdx.z, head = blockIdx.y, first = blockIdx.x * kEdgePlaces + 16 * Warp();
    const Range places = ExtentOf(problem, batch, head, first / problem.group_size).places;
    return {
        {problem, batch, head, places.begin + first % problem.group_size + Lane() / 4, places.end},
        PlaceIndex(problem, batch, head, first)};
  }
};

// Initializes `sums` with the part of the queries' gradient that comes from the tail's slope.
template <int kSize>
DSV_DEVICE void LoadSlopeGradient(const GradientBuffers& gradients, const QueryPair& pair,
                                  float (&sums)[kSize]) {
  uint32_t fragment[kSize / 2];
  LoadFragment(fragment, [&](int half, int piece) {
    // The same kernel may write these rows, which rules out the read-only cache.
    return pair.Valid(half) ? __ldcg(pair.Piece(gradients.query, half, piece)) : uint4{};
  });
  Unpack(fragment, sums);
}

template <int kDim>
__global__ void SetUpQueriesKernel(const __grid_constant__ AttentionProblem problem,
                                   const __grid_constant__ GradientBuffers gradients,
                                   const __grid_constant__ QueryScratch scratch) {
  const EdgeWarp warp = EdgeWarp::Own(problem);
  float sums[kDim / 2] = {};
  if (problem.tail_gains != nullptr) LoadSlopeGradient(gradients, warp.pair, sums);
#pragma unroll
  for (int i = 0; i < kDim / 2; ++i) QuerySums<kDim>(scratch, warp.index)[32 * i] = sums[i];
  const auto statistics = QueryStatistics::Of<kDim>(problem, gradients, warp.pair);
  if (QuadLane() != 0) return;
  for (int half = 0; half < 2; ++half) {
    const int64_t at = warp.index + Lane() / 4 + 8 * half;
    scratch.logit_offset[at] = statistics.logit_offset[half];
    scratch.delta[at] = statistics.delta[half];
    scratch.tail_delta[at] =
        statistics.delta[half] - warp.pair.Read(problem, gradients.tail_shifts, half, 0);
  }
}

template <int kDim>
__global__ void FinishQueriesKernel(const __grid_constant__ AttentionProblem problem,
                                    const __grid_constant__ GradientBuffers gradients,
                                    const __grid_constant__ QueryScratch scratch) {
  const EdgeWarp warp = EdgeWarp::Own(problem);
  float sums[kDim / 2];
#pragma unroll
  for (int i = 0; i < kDim / 2; ++i) sums[i] = QuerySums<kDim>(scratch, warp.index)[32 * i];
  warp.pair.Store(gradients.query, sums, {problem.scale, problem.scale});
}

}  // namespace

cudaError_t Backward(const AttentionProblem& problem, const GradientBuffers& gradients,
                     const QueryScratch& scratch, cudaStream_t stream) {
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    using Pass = TileBackward<kDim>;
    const auto launch = [&](auto kernel, int blocks, int threads, size_t shared_bytes,
                            auto... more) {
      return Launch(kernel, dim3(blocks, problem.heads, problem.batch), threads, shared_bytes,
                    stream, problem, gradients, scratch, more...);
    };
    const int edge_blocks = problem.groups * (problem.group_size / kEdgePlaces);
    const int longest = problem.lists.stride[problem.heads_longest_first[0]];
    const int pieces = std::max<int>(1, CeilDiv(longest, Pass::kTiles * Pass::kKeys));
    cudaError_t status = launch(SetUpQueriesKernel<kDim>, edge_blocks, 2 * kEdgePlaces, 0);
    if (status != cudaSuccess) return status;
    status = launch(BackwardKernel<kDim>, problem.groups * pieces, 32 * kWarps,
                    sizeof(typename Pass::Shared), pieces);
    if (status != cudaSuccess) return status;
    return launch(FinishQueriesKernel<kDim>, edge_blocks, 2 * kEdgePlaces, 0);
  });
}

}  // namespace dsv::kernels::cuda::portable
