// Sorts the rows of each cell (kCell consecutive queries or keys of one head) so that rows with
// similar features are adjacent. A block handles one cell. A thread handles 16 consecutive places
// (positions in the order), and holds their 8-bit features in 64 registers.
//
// The cell is halved recursively into parts. At each level, a part's threads find two clusters with
// integer dot products and sums, and then sort the part's rows along the line between the clusters.
// The sort is bitonic, and exchanges values in registers, by shuffles or through shared memory.
// Empty places always stay last, so a warp with only empty places just joins the sums and barriers.
//
// If the cells are too few to fill the GPU, two or four blocks share each cell. They all compute
// the first halvings, and then each continues alone with its own half or quarter.

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/group_by_content.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kOwn = 16;  // The number of places for each thread.
constexpr int kThreads = kCell / kOwn;
constexpr int kWarps = kThreads / 32;
constexpr int kRank = kFeatureRank;
// A sort key has the row's index in its low bits. The high bits hold the row's position along the
// line between the clusters, plus an offset that makes it positive.
constexpr int kRowBits = 13;
constexpr int kPositionOffset = 1 << 18;
constexpr int kFourOnes = 0x01010101;
static_assert(kCell == 1 << kRowBits && kRank == 16 && kQueryRun == kOwn);

struct Shared {
  uint32_t keys[kOwn][kThreads];  // Between sorts: the row at each place.
  int by_warp[kWarps][2 * kRank];
};

using Bytes = int[kRank / 4];

// Unlike __syncthreads, this barrier may be reached from different points in the code.
DSV_DEVICE void MeetBlock() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Sums over the `threads` threads of a part, a power of two. The whole block must call it.
template <int kCount>
DSV_DEVICE void SumOverPart(int (&values)[kCount], int threads, Shared& shared) {
  if (threads < 32) {
    for (int distance = 1; distance < threads; distance *= 2) {
#pragma unroll
      for (int& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return;
  }
#pragma unroll
  for (int& value : values) value = __reduce_add_sync(kAllLanes, value);
  if (threads == 32) return;
  if (Lane() == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared.by_warp[threadIdx.x / 32][i] = values[i];
  }
  MeetBlock();
  const int first_warp = threadIdx.x / threads * (threads / 32);
  int sum = 0;
  for (int warp = 0; warp < threads / 32 && Lane() < kCount; ++warp)
    sum += shared.by_warp[first_warp + warp][Lane()];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = __shfl_sync(kAllLanes, sum, i);
  MeetBlock();
}

DSV_DEVICE int Channel(const Bytes& bytes, int channel) {
  return static_cast<int8_t>(bytes[channel / 4] >> (channel % 4 * 8));
}

// This is __byte_perm, but volatile, so that its results are not kept in registers across a loop.
DSV_DEVICE int Permute(int low, int high, int selector) {
  int result;
  asm volatile("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

DSV_DEVICE int Dot(const Bytes& a, const Bytes& b) {
  return __dp4a(a[0], b[0], __dp4a(a[1], b[1], __dp4a(a[2], b[2], __dp4a(a[3], b[3], 0))));
}

// The ATen version must give the same bits, so no step may be fused or approximate.
DSV_DEVICE void Round(const float (&values)[kRank], float range, Bytes& bytes) {
  const float scale = __fdiv_rn(kLargestFeature, fmaxf(range, kLeastRange));
#pragma unroll
  for (int& word : bytes) word = 0;
#pragma unroll
  for (int c = 0; c < kRank; ++c)
    bytes[c / 4] |= (__float2int_rn(__fmul_rn(values[c], scale)) & 0xff) << (c % 4 * 8);
}

// One head's queries or keys, from the start of the block's cell.
struct Cell {
  const char* features;
  uint32_t row_stride;
  int rows;
  int4* rounded;
  int share_begin, share_size;  // The places whose final order this block must find.

  // Returns whether this warp has rows in a part of `size` places that overlaps the block's share.
  DSV_DEVICE bool WarpIsBusy(int size) const {
    const int first = threadIdx.x / 32 * 32 * kOwn;
    return Uniform(first < rows && (first ^ share_begin) < max(size, share_size));
  }

  DSV_DEVICE void Read(int row, float (&values)[kRank]) const {
    const auto* from = reinterpret_cast<const uint4*>(features + uint64_t{row_stride} * row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float eight[8];
      Unpack(__ldg(from + half), eight);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[8 * half + i] = isfinite(eight[i]) ? eight[i] : 0;
    }
  }

  DSV_DEVICE void ReadRounded(int row, bool present, Bytes& bytes) const {
    const int4 words = present ? rounded[row] : int4{};
    bytes[0] = words.x, bytes[1] = words.y, bytes[2] = words.z, bytes[3] = words.w;
  }

  // Fills `rounded` and returns its quantization step. The whole block must call this.
  DSV_DEVICE float WriteRounded(Shared& shared) const {
    float bounds[2 * kRank];  // Each channel's maximum, then each channel's negated minimum.
    for (float& bound : bounds) bound = -kInfinity;
    float values[kRank];
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      Read(row, values);
#pragma unroll
      for (int i = 0; i < 2 * kRank; ++i)
        bounds[i] = fmaxf(bounds[i], i < kRank ? values[i % kRank] : -values[i % kRank]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kRank; ++i) {
      for (int distance = 1; distance < 32; distance *= 2)
        bounds[i] = fmaxf(bounds[i], __shfl_xor_sync(kAllLanes, bounds[i], distance));
      if (Lane() == 0) shared.by_warp[threadIdx.x / 32][i] = __float_as_int(bounds[i]);
    }
    __syncthreads();
    float bound = -kInfinity;
    for (int warp = 0; warp < kWarps; ++warp)
      bound = fmaxf(bound, __int_as_float(shared.by_warp[warp][Lane()]));

    float middle[kRank], range = 0;
#pragma unroll
    for (int c = 0; c < kRank; ++c) {
      const float high = __shfl_sync(kAllLanes, bound, c);
      const float low = -__shfl_sync(kAllLanes, bound, kRank + c);
      middle[c] = __fmul_rn(__fadd_rn(high, low), 0.5f);
      range = fmaxf(range, fmaxf(__fsub_rn(high, middle[c]), __fsub_rn(middle[c], low)));
    }
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      Read(row, values);
#pragma unroll
      for (int c = 0; c < kRank; ++c) values[c] = __fsub_rn(values[c], middle[c]);
      Bytes bytes;
      Round(values, range, bytes);
      rounded[row] = {bytes[0], bytes[1], bytes[2], bytes[3]};
    }
    __syncthreads();
    return range / kLargestFeature;
  }
};

// A thread's share of a part of `size` places. The whole block must make the same calls.
class Part {
 public:
  DSV_DEVICE Part(const Cell& cell, int size, Shared& shared)
      : shared_(shared),
        busy_(cell.WarpIsBusy(size)),
        threads_(size / kOwn),
        own_(busy_ ? cell.rows - static_cast<int>(threadIdx.x) * kOwn : 0),
        count_(min(size, max(0, cell.rows - FirstThread() * kOwn))) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) cell.ReadRounded(Row(i), i < own_, features_[i]);
    for (int& total : totals_) total = 0;
    if (busy_) {
#pragma unroll
      for (int i = 0; i < kOwn; i += 4)
        ByChannel(i, [&](int c, int four) { totals_[c] = __dp4a(four, kFourOnes, totals_[c]); });
    }
    SumOverPart(totals_, threads_, shared_);
  }

  DSV_DEVICE int Row(int place) const { return shared_.keys[place][threadIdx.x]; }

  // Makes keys that sort the rows along the line between the part's two clusters, with empty places
  // last. To match the ATen version exactly, no floating-point step may be fused or approximate.
  DSV_DEVICE void SortKeys(uint32_t (&keys)[kOwn]) const {
    if (!busy_) return OnlyJoinSums(keys);
    const float count = max(count_, 1);
    Bytes direction;
    const float deviation = __fdiv_rn(__fsqrt_rn(PointAlongWidestChannel(direction)), count);
    const float margin = fmaxf(__fmul_rn(deviation, kClusterMargin), 1);

#pragma unroll 1
    for (int round = 0; round < kClusterRounds; ++round) {
      int total = 0;
#pragma unroll
      for (int c = 0; c < kRank; ++c) total += Channel(direction, c) * totals_[c];
      const float middle = __fdiv_rn(__int2float_rn(total), count);
      const float length = __fsqrt_rn(max(Dot(direction, direction), 1));
      const float gain = __fdiv_rn(kLargestFeature, __fmul_rn(length, margin));
      int sums[kRank + 1] = {};  // The sums of feature * side, and then the sum of `side` alone.
#pragma unroll
      for (int first = 0; first < kOwn; first += 4) {
        int sides = 0;  // Each of four bytes says, from -127 to 127, which cluster a row leans to.
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          const float offset = __fmul_rn(__fsub_rn(Dot(features_[i], direction), middle), gain);
          const int side =
              i < own_ ? __float2int_rn(fminf(fmaxf(offset, -kLargestFeature), kLargestFeature))
                       : 0;
          sides = __byte_perm(sides, side, 0x4321);
        }
        ByChannel(first, [&](int c, int four) { sums[c] = __dp4a(four, sides, sums[c]); });
        sums[kRank] = __dp4a(sides, kFourOnes, sums[kRank]);
      }
      SumOverPart(sums, threads_, shared_);
      PointTowards(sums, direction);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t position = Dot(features_[i], direction) + kPositionOffset;
      keys[i] = i < own_ ? position << kRowBits | Row(i) : ~0u;
    }
  }

  // The squared distance starts at 1 to allow for differences that quantization removed.
  DSV_DEVICE float DistanceFromMean(int place) const {
    const float share = 1.0f / count_;
    float squares = 1;
#pragma unroll
    for (int c = 0; c < kRank; ++c) {
      const float difference = Channel(features_[place], c) - totals_[c] * share;
      squares = fmaf(difference, difference, squares);
    }
    return sqrtf(squares);
  }

 private:
  // An idle warp calls this in place of SortKeys, so that it reaches the same barriers.
  DSV_DEVICE void OnlyJoinSums(uint32_t (&keys)[kOwn]) const {
    for (uint32_t& key : keys) key = ~0u;
    if (threads_ <= 32) return;
#pragma unroll 1
    for (int sum = 0; sum <= kClusterRounds; ++sum) {
      if (Lane() <= kRank) shared_.by_warp[threadIdx.x / 32][Lane()] = 0;
      MeetBlock();
      MeetBlock();
    }
  }

  DSV_DEVICE int FirstThread() const { return threadIdx.x & -threads_; }

  // Calls visit(channel, word) for each channel. `word` packs that channel's bytes for the four
  // places from `first`, so that one dot product sums over all four.
  template <typename Visit>
  DSV_DEVICE void ByChannel(int first, const Visit& visit) const {
#pragma unroll
    for (int c = 0; c < kRank; c += 2) {
      const int pairs = c % 4 ? 0x7362 : 0x5140;
      const int low = Permute(features_[first][c / 4], features_[first + 1][c / 4], pairs);
      const int high = Permute(features_[first + 2][c / 4], features_[first + 3][c / 4], pairs);
      visit(c, Permute(low, high, 0x5410));
      visit(c + 1, Permute(low, high, 0x7632));
    }
  }

  // Points `direction` along the channel with the largest variance, or the first one in a tie.
  // Returns that variance times the square of the row count.
  DSV_DEVICE float PointAlongWidestChannel(Bytes& direction) const {
    int squares[kRank] = {};
#pragma unroll
    for (int i = 0; i < kOwn; i += 4)
      ByChannel(i, [&](int c, int four) { squares[c] = __dp4a(four, four, squares[c]); });
    SumOverPart(squares, threads_, shared_);
    int64_t most = -1;
    int widest = 0;
#pragma unroll
    for (int c = 0; c < kRank; ++c) {
      const int64_t variation = int64_t{squares[c]} * count_ - int64_t{totals_[c]} * totals_[c];
      if (variation > most) most = variation, widest = c;
    }
#pragma unroll
    for (int word = 0; word < kRank / 4; ++word)
      direction[word] =
          word == widest / 4 ? static_cast<int>(kLargestFeature) << (widest % 4 * 8) : 0;
    return __ll2float_rn(most);
  }

  // Points `direction` from the mean of the negative cluster to the mean of the positive one.
  DSV_DEVICE void PointTowards(const int (&sums)[kRank + 1], Bytes& direction) const {
    float values[kRank], range = 0;
#pragma unroll
    for (int c = 0; c < kRank; ++c) {
      values[c] = __ll2float_rn(int64_t{sums[c]} * count_ - int64_t{totals_[c]} * sums[kRank]);
      range = fmaxf(range, fabsf(values[c]));
    }
    Round(values, range, direction);
  }

  Shared& shared_;
  const bool busy_;
  const int threads_;
  const int own_;    // This thread's first `own_` places hold a row.
  const int count_;  // The number of rows in the part.
  Bytes features_[kOwn];
  int totals_[kRank];
};

// Orders each pair of a thread's keys whose places differ by the bits of kMask.
template <int kMask>
DSV_DEVICE void OrderOwn(uint32_t (&keys)[kOwn]) {
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (i > (i ^ kMask)) continue;
    const uint32_t low = min(keys[i], keys[i ^ kMask]);
    keys[i ^ kMask] = max(keys[i], keys[i ^ kMask]);
    keys[i] = low;
  }
}

template <int... kMasks>
DSV_DEVICE void OrderOwnInTurn(uint32_t (&keys)[kOwn]) {
  (OrderOwn<kMasks>(keys), ...);
}

// Like OrderOwn, but between threads whose indices differ by the bits of `mask`.
template <bool kMirrored>
DSV_DEVICE void OrderAcross(uint32_t (&keys)[kOwn], int mask, bool busy, Shared& shared) {
  uint32_t theirs[kOwn];
  if (mask < 32) {
    if (!busy) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) theirs[i] = __shfl_xor_sync(kAllLanes, keys[i], mask);
  } else {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) shared.keys[i][threadIdx.x] = keys[i];
    __syncthreads();
    if (!busy) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) theirs[i] = shared.keys[i][threadIdx.x ^ mask];
  }
  const bool lower = threadIdx.x < (threadIdx.x ^ mask);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t other = theirs[kMirrored ? kOwn - 1 - i : i];
    keys[i] = lower ? min(keys[i], other) : max(keys[i], other);
  }
}

// Sorts each part of `threads` threads, and leaves the rows in shared memory.
DSV_DEVICE void Sort(uint32_t (&keys)[kOwn], int threads, bool busy, Shared& shared) {
  if (busy) OrderOwnInTurn<1, 3, 1, 7, 2, 1, 15, 4, 2, 1>(keys);
  for (int merged = 2; merged <= threads; merged *= 2) {
    OrderAcross<true>(keys, merged - 1, busy, shared);
    for (int mask = merged / 4; mask > 0; mask /= 2) OrderAcross<false>(keys, mask, busy, shared);
    if (busy) OrderOwnInTurn<8, 4, 2, 1>(keys);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) shared.keys[i][threadIdx.x] = keys[i] % kCell;
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 1)
    GroupKernel(const __grid_constant__ GroupingProblem problem) {
  __shared__ Shared shared;
  const int head = blockIdx.x % problem.heads, batch = blockIdx.z;
  // The queries take longer, so their blocks start first.
  const int query_cells = problem.queries.cells.count;
  const GroupingProblem::Side& side = blockIdx.y < query_cells ? problem.queries : problem.keys;
  const Range rows = side.cells[blockIdx.y < query_cells ? blockIdx.y : blockIdx.y - query_cells];
  const int first = rows.begin;
  const int64_t start = (int64_t{batch} * problem.heads + head) * side.rows + first;
  const int share_size = kCell / problem.blocks_per_cell;
  const int share_begin = blockIdx.x / problem.heads * share_size;
  if (share_begin >= rows.size()) return;
  const Cell cell = {RowOf(side.features, batch, head, first),
                     side.features.row_stride,
                     rows.size(),
                     static_cast<int4*>(side.rounded) + start,
                     share_begin,
                     share_size};

  const int first_place = threadIdx.x * kOwn;
  for (int i = 0; i < kOwn; ++i) shared.keys[i][threadIdx.x] = first_place + i;
  const float unit = cell.WriteRounded(shared);
  for (int size = 1 << (32 - __clz(cell.rows - 1)); size > side.leaf; size /= 2) {
    uint32_t keys[kOwn];
    Part(cell, size, shared).SortKeys(keys);
    Sort(keys, size / kOwn, cell.WarpIsBusy(size), shared);
  }

  const int own = cell.WarpIsBusy(side.leaf) ? cell.rows - first_place : 0;
  for (int i = 0; i < kOwn && i < own; ++i) {
    const int row = shared.keys[i][threadIdx.x];
    side.order[start + first_place + i] = first + row;
    side.places[start + row] = first + first_place + i;
  }
  if (side.distances == nullptr) return;
  const Part leaf(cell, side.leaf, shared);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (i < own) side.distances[start + leaf.Row(i)] = unit * leaf.DistanceFromMean(i);
  }
}

}  // namespace

cudaError_t GroupByContent(const GroupingProblem& problem, cudaStream_t stream) {
  const int cells = problem.queries.cells.count + problem.keys.cells.count;
  return Launch(GroupKernel, dim3(problem.heads * problem.blocks_per_cell, cells, problem.batch),
                kThreads, 0, stream, problem);
}

}  // namespace dsv::kernels::cuda
