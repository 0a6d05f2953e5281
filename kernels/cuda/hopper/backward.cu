// Sparse attention's backward pass, as one kernel with five matrix products. cuda/attention.h
// defines groups, lists, slices, pieces and the tail's slope.
//
// A block handles a whole group of queries, and keeps them and their output gradients in shared
// memory. So each gathered key is added to the global sums only once for each group, which matters
// because those atomic adds are the bottleneck. The queries' gradient stays in registers, which
// leaves none for a producer warpgroup. With a head dimension of 256, a block has room for only 128
// queries. If the schedule cuts a group's list, a block handles one piece of it.
//
// The tail's slope is processed first, in the shared memory that the keys will use later. Then, for
// each tile of 64 keys:
// 1. Each warpgroup takes half of the queries, 64 at a time. It computes the probabilities and the
//    logits' gradient, writes both to shared memory, and adds to the queries' gradient.
// 2. Warpgroup 0 computes the values' gradient and gathers the next tile. Warpgroup 1 then computes
//    the keys' gradient. They take turns, so one adds to the sums while the other computes.
//
// A thread uses 128 registers for the queries' gradient. Step 1 adds 32 for logits, 32 for their
// gradient and 16 for packed values. Step 2 has 64 for its result, enough for 128 channels.

#include "kernels/cuda/half_sums.cuh"
#include "kernels/cuda/hopper/tiles.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::hopper {
namespace {

constexpr int kTileKeys = 64;
constexpr int kBlockThreads = 2 * kWarpgroup;

// Named barriers. One warpgroup arrives, and the other waits.
enum Signal : uint32_t {
  kFirstStepDone,  // Warpgroup 1 arrives.
  kValuesStarted,  // Warpgroup 0 arrives.
  kPanelRead,      // Warpgroup w arrives at kPanelRead + w when it has read its panel.
};

DSV_DEVICE void Arrive(uint32_t signal) {
  cutlass::arch::NamedBarrier::arrive(kBlockThreads, signal);
}
DSV_DEVICE void Await(uint32_t signal) { cutlass::arch::NamedBarrier::sync(kBlockThreads, signal); }

// A block's share of one group's list.
struct Piece {
  int batch, head, slice;
  int index, halvings;
  int cut;  // The list's number among those that are cut.

  static DSV_DEVICE Piece OfBlock(const AttentionProblem& problem,
                                  const BackwardSchedule& schedule) {
    int at = schedule.stretch_count - 1;
    while (schedule.stretches[at].first_block > blockIdx.x) --at;
    const BackwardSchedule::Stretch& stretch = schedule.stretches[at];
    const unsigned block = blockIdx.x - stretch.first_block;
    const int within = block >> stretch.halvings;
    const unsigned list = stretch.first_list + within;
    const unsigned clip = list / SlicesPerHead(problem);
    return {.batch = Uniform(clip % problem.batch),
            .head = Uniform(problem.heads_longest_first[clip / problem.batch]),
            .slice = Uniform(list % SlicesPerHead(problem)),
            .index = static_cast<int>(block % (1 << stretch.halvings)),
            .halvings = stretch.halvings,
            .cut = stretch.first_cut + within};
  }

  // Returns the first entry of piece `index + later`, in a list of `length` entries.
  DSV_DEVICE int Start(int length, int later = 0) const {
    return (length / kTileKeys * (index + later) >> halvings) * kTileKeys;
  }
};

// The addresses that a block reads and adds to. They are kept in shared memory because the loop has
// no registers for them, and the gathers would evict spilled values from L1.
struct Places {
  const int* list;
  const float* bias;
  char* sums;
  EntryRows keys, values;
  Range queries;  // From the first place of the slice to the end of its group.
  SumScales scales;
};

template <int kSlice, int kDim>
struct Shared {
  Tile<kSlice, kDim> upstream;
  Tile<kSlice, kDim> queries;
  Panel<kSlice> probabilities;
  Panel<kSlice> logit_gradient;
  Tile<kTileKeys, kDim> keys;
  Tile<kTileKeys, kDim> values;
  float bias[kTileKeys];
  QueryStatistics statistics[kSlice / 2];  // For each quad's pair of rows.
  __nv_bfloat162 tail_shifts[kSlice / 2];  // Also for each pair of rows. fp32 would not fit.
  Barrier tile_full;
  int first_entry;
  Piece piece;
  Places places;

  // These return the two operands of a warpgroup's product in step 2.
  DSV_DEVICE Panel<kSlice>& WeightsFor(int warpgroup) {
    return warpgroup == 0 ? probabilities : logit_gradient;
  }
  DSV_DEVICE Tile<kSlice, kDim>& RowsFor(int warpgroup) {
    return warpgroup == 0 ? upstream : queries;
  }
  // Before the first tile of keys, this holds a strip of 64 of the slope's rows.
  DSV_DEVICE Tile<kTileKeys, kDim>& StripFor(int warpgroup) {
    return warpgroup == 0 ? values : keys;
  }
};

template <int kSlice, int kDim, typename Sum>
class SliceBackward {
 public:
  DSV_DEVICE SliceBackward(const AttentionProblem& problem, const GradientBuffers& gradients,
                           const Piece& piece)
      : problem_(problem),
        gradients_(gradients),
        slice_(piece.slice),
        batch_(piece.batch),
        head_(piece.head) {}

  DSV_DEVICE void Run(const Piece& piece, float* cut_sums) {
    const int group = kDim > 128 ? slice_ * kSlice / problem_.group_size : slice_;
    const ListExtent extent = ExtentOf(problem_, batch_, head_, group);
    const int start = Uniform(piece.Start(extent.length));
    const int length = Uniform(piece.Start(extent.length, 1)) - start;
    biased_ = Uniform(extent.biased) - start;
    const Range queries = {extent.places.begin + slice_ * kSlice % problem_.group_size,
                           extent.places.end};
    if (threadIdx.x == 0) {
      shared_.piece = piece;
      shared_.places = {.list = ListOf(problem_, batch_, head_, group) + start,
                        .bias = BiasOf(problem_, batch_, head_, group) + start,
                        .sums = SumsOf(problem_, gradients_, batch_, head_),
                        .keys = EntryRows::OfKeys(problem_, batch_, head_),
                        .values = EntryRows::OfValues(problem_, batch_, head_),
                        .queries = queries,
                        .scales = SumScales::Of(problem_, gradients_, batch_, head_)};
    }
    const bool has_slope = problem_.tail_gains != nullptr;
    const int segment = has_slope ? SegmentOf(problem_, group).index : 0;
    if (has_slope) LoadStrip(segment, 0);
    float2 shares[kChunks];
    LoadSlice(queries, length, shares);

    // The shifts are what the slope adds to the gradient of the tail's weights. Every piece of a
    // list needs them, but only the first piece adds the slope's terms to the gradients.
    float shifts[kChunks][2] = {};
    if (has_slope) {
#pragma unroll
      for (int first = 0; first < kStrips; first += 2) {
        if (first > 0) {
          LoadStrip(segment, first);
          if (piece.index == 0) AddSlopeGradient(segment, first - 2);
          FinishLoading();
        }
        MultiplyStrips(first, shares, piece.index == 0, shifts);
      }
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto pair = __floats2bfloat162_rn(QuadSum(shifts[chunk][0]), QuadSum(shifts[chunk][1]));
      if (QuadLane() == 0) shared_.tail_shifts[Quad(chunk)] = pair;
      Pin(query_sums_[chunk]);
    }

    int entry = Uniform(shared_.first_entry);
    if (warpgroup_ == 0 && length > 0) {
      int entries[kTileKeys / 16];
      LoadEntries(List() + entry, entries);
      Gather(entry, entries);
    }
    if (has_slope && piece.index == 0) AddSlopeGradient(segment, (kStrips - 1) / 2 * 2);
    Arrive(kPanelRead + warpgroup_);
    for (int done = 0; done < length; done += kTileKeys) {
      const int next = entry + kTileKeys == length ? 0 : entry + kTileKeys;
      shared_.tile_full.wait(done / kTileKeys % 2);
      FirstStep(entry);
      SecondStep(entry, next, done + kTileKeys < length);
      if (threadIdx.x == 0) *Progress() = __fdividef(next, length);
      entry = next;
    }
    Await(kPanelRead + 1 - warpgroup_);

    if (shared_.piece.halvings > 0 && !JoinPieces(cut_sums)) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Queries(shared_.places.queries, chunk)
          .Store(gradients_.query, query_sums_[chunk], {problem_.scale, problem_.scale});
    }
  }

 private:
  static constexpr int kChunks = kSlice / 2 / kProductRows;
  static constexpr int kStrips = kDim / kTileKeys;
  static constexpr int kResultChannels = kDim < 128 ? kDim : 128;

  DSV_DEVICE int FirstRow(int chunk) const { return (warpgroup_ * kChunks + chunk) * kProductRows; }
  DSV_DEVICE const int* List() const { return shared_.places.list; }
  DSV_DEVICE QueryPair Queries(Range places, int chunk) const {
    return {problem_, batch_, head_, places.begin + FirstRow(chunk) + ProductRow(), places.end};
  }
  DSV_DEVICE int Quad(int chunk) const {
    return FirstRow(chunk) / 2 + threadIdx.x % kWarpgroup / 4;
  }

  // The fraction of its list that some running block has done. A new block starts at that fraction
  // and wraps around, so all blocks sweep the sorted keys together and their sums stay in L2.
  DSV_DEVICE volatile float* Progress() const {
    return reinterpret_cast<float*>(problem_.shared_counter);
  }

  DSV_DEVICE void LoadSlice(Range places, int length, float2 (&tail_shares)[kChunks]) {
    Tile<kSlice, kDim>& tile = shared_.RowsFor(warpgroup_);
    const RowOrder order = QueryOrder(problem_, batch_, head_);
    tile.Load(warpgroup_ == 0 ? gradients_.output : problem_.query, order, batch_, head_,
              places.begin, places.end);
    // QueryStatistics reads the output only a few rows at a time, so prefetch all of the rows.
    if (const int place = places.begin + threadIdx.x; threadIdx.x < kSlice && place < places.end) {
      PrefetchRow<kDim>(RowOf(problem_.output, batch_, head_, order[place]));
    }
    if (threadIdx.x == 0) {
      shared_.tile_full.init(kWarpgroup);
      const int tiles = length / kTileKeys;
      shared_.first_entry = min(static_cast<int>(*Progress() * tiles), tiles - 1) * kTileKeys;
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const QueryPair pair = Queries(places, chunk);
      tail_shares[chunk] = pair.TailShares(problem_);
      const auto statistics = QueryStatistics::Of<kDim>(problem_, gradients_, pair);
      if (QuadLane() == 0) shared_.statistics[Quad(chunk)] = statistics;
    }
    FinishLoading();
  }

  static DSV_DEVICE void FinishLoading() {
    WaitForCopies();
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  // Each warpgroup starts to load one of the two strips of the slope from strip `first`.
  DSV_DEVICE void LoadStrip(int segment, int first) {
    if (warpgroup_ >= kStrips) return;
    const int row = segment * kDim + (first + warpgroup_) * kTileKeys;
    shared_.StripFor(warpgroup_)
        .Load(problem_.slopes, RowOrder(nullptr, 0, 0), batch_, head_, row, row + kTileKeys);
  }

  // Multiplies the output's gradient by the loaded strips of the slope. The product initializes
  // those channels of the queries' gradient, and adds to `shifts`. The panels receive the same
  // channels of the queries, each query times the share of its attention that goes to the tail.
  DSV_DEVICE void MultiplyStrips(int first, const float2 (&shares)[kChunks], bool starts_sums,
                                 float (&shifts)[kChunks][2]) {
    const float factor = starts_sums ? 1 / problem_.scale : 0;
#pragma unroll
    for (int at = 0; at < kChunks * (kStrips > 1 ? 2 : 1); ++at) {
      const int chunk = at % kChunks, strip = at / kChunks, channel = (first + strip) * kTileKeys;
      float products[kTileKeys / 2], queries[kTileKeys / 2];
      StartDotProducts(products, shared_.upstream.From(FirstRow(chunk)),
                       shared_.StripFor(strip).From(0));
      uint32_t packed[kTileKeys / 4], weighted[kTileKeys / 4];
      shared_.queries.Read(FirstRow(chunk), channel, packed);
      ScaleRows(packed, shares[chunk], weighted);
      shared_.WeightsFor(strip).Store(FirstRow(chunk), weighted);
      WaitForProducts<0>(products);
      Unpack(packed, queries);
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        shifts[chunk][i / 2 % 2] += products[i] * queries[i];
        query_sums_[chunk][channel / 2 + i] =
            products[i] * (factor * (i / 2 % 2 ? shares[chunk].y : shares[chunk].x));
      }
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  // Each warpgroup adds one strip of the slope's gradient, from the panel that MultiplyStrips left.
  DSV_DEVICE void AddSlopeGradient(int segment, int first) {
    if (warpgroup_ >= kStrips) return;
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kResultChannels) {
      float result[kResultChannels / 2];
      StartTransposedSum<kSlice>(result, shared_.WeightsFor(warpgroup_).From(0),
                                 shared_.upstream.From(0, channel));
      WaitForProducts<0>(result);
      AddToSlopeGradient(SlopeGradientOf(problem_, gradients_, batch_, head_, segment), kDim,
                         first * kTileKeys + threadIdx.x / 32 * 16, channel, result);
    }
  }

  DSV_DEVICE void Gather(int entry, const int (&entries)[kTileKeys / 16]) {
    const bool biased = entry < biased_;
    shared_.keys.Gather(EntryRows(shared_.places.keys), entries, biased);
    shared_.values.Gather(EntryRows(shared_.places.values), entries, biased);
    if (const int at = 4 * threadIdx.x; biased && at < kTileKeys) {
      Copy16(SharedAddress(shared_.bias + at), shared_.places.bias + entry + at);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared_.tile_full));
  }

  DSV_DEVICE void FirstStep(int entry) {
    const auto keys = shared_.keys.From(0);
    uint32_t packed[kTileKeys / 4];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int row = FirstRow(chunk);
      float logits[kTileKeys / 2], gradient[kTileKeys / 2];
      StartDotProducts(logits, shared_.queries.From(row), keys);
      // Wait for the previous chunk's product, which reads `packed`, before `packed` is reused.
      if (chunk > 0) WaitForProducts<1>();
      StartDotProducts(gradient, shared_.upstream.From(row), shared_.values.From(0));
      const QueryStatistics statistics = shared_.statistics[Quad(chunk)];

      WaitForProducts<1>(logits);
      if (entry < biased_) AddBias(logits, shared_.bias);
      statistics.ToProbabilities(logits, problem_.scale * kLog2E);
      Pack(logits, packed);
      if (chunk == 0) Await(kPanelRead + 1 - warpgroup_);
      shared_.probabilities.Store(row, packed);

      WaitForProducts<0>(gradient);
      if (entry < biased_) ShiftTail(gradient, chunk, biased_ - entry);
      statistics.ToLogitGradient(gradient, logits);
      Pack(gradient, packed);
      shared_.logit_gradient.Store(row, packed);
      StartWeightedSum(query_sums_[chunk], packed, keys);
    }
    cutlass::arch::fence_view_async_shared();
  }

  // The slope is part of the tail's values, so it adds to the gradient of the tail's weights.
  DSV_DEVICE void ShiftTail(float (&gradient)[kTileKeys / 2], int chunk, int columns) const {
    const float2 shifts = __bfloat1622float2(shared_.tail_shifts[Quad(chunk)]);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      if (IsBefore(i, columns)) gradient[i] += i / 2 % 2 ? shifts.y : shifts.x;
    }
  }

  DSV_DEVICE void SecondStep(int entry, int next, bool has_next) {
    int entries[kTileKeys / 16];
    LoadEntries(List() + next, entries);
    const auto* pairs = reinterpret_cast<const int2*>(List() + entry) + ProductRow() / 2;
    const int2 targets[2] = {pairs[0], pairs[4]};

    const auto weights = shared_.WeightsFor(warpgroup_).From(0);
    WaitForProducts<0>();
    if (warpgroup_ == 0) {
      Await(kFirstStepDone);
    } else {
      Arrive(kFirstStepDone);
      Await(kValuesStarted);
    }
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kResultChannels) {
      float result[kResultChannels / 2];
      StartTransposedSum<kSlice>(result, weights, shared_.RowsFor(warpgroup_).From(0, channel));
      if (warpgroup_ == 0 && channel == 0) {
        Arrive(kValuesStarted);
        if (has_next) Gather(next, entries);
      }
      WaitForProducts<0>(result);
      if (channel + kResultChannels == kDim) Arrive(kPanelRead + warpgroup_);
      AddToSums(result, channel, targets);
    }
  }

  // Neighbouring quads trade halves of their rows, so that each add covers a whole 128-byte line.
  DSV_DEVICE void AddToSums(const float (&result)[kResultChannels / 2], int channel,
                            const int2 (&targets)[2]) const {
    constexpr int kRowBytes = 2 * kDim * sizeof(Sum);
    // A lane has this many of the result's values in each line of two rows.
    constexpr int kPerLine = 64 / sizeof(Sum);
    const bool odd = threadIdx.x & 4;
    const float scale = warpgroup_ == 0 ? shared_.places.scales.value : shared_.places.scales.key;
    char* sums = shared_.places.sums + ((1 - warpgroup_) * kDim + channel) * sizeof(Sum) +
                 16 * (threadIdx.x % 8);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* even_row = sums + int64_t{targets[half].x} * kRowBytes;
      char* odd_row = sums + int64_t{targets[half].y} * kRowBytes;
#pragma unroll
      for (int line = 0; line < kResultChannels / 2 / kPerLine; ++line) {
        uint32_t even_words[4], odd_words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* own = result + kPerLine * line + 2 * half;
          const uint32_t low = WordOfSum<Sum>(own, i, scale);
          const uint32_t high = WordOfSum<Sum>(own + kPerLine / 2, i, scale);
          const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 4);
          even_words[i] = odd ? traded : low;
          odd_words[i] = odd ? high : traded;
        }
        AddWords<Sum>(even_row + 128 * line, even_words);
        AddWords<Sum>(odd_row + 128 * line, odd_words);
      }
    }
  }

  // Adds this piece's gradient of the queries to a sum that the list's pieces share. The last piece
  // to finish reads the total back, and returns true.
  DSV_DEVICE bool JoinPieces(float* cut_sums) {
    float* sums = cut_sums + int64_t{shared_.piece.cut} * CutFloats(kSlice, kDim);
    const auto for_each_four = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kChunks * kDim / 2; i += 4) {
        visit(sums + i * kBlockThreads + 4 * threadIdx.x,
              query_sums_[i / (kDim / 2)] + i % (kDim / 2));
      }
    };
    for_each_four(
        [](float* sum, const float* own) { AddFour(sum, {own[0], own[1], own[2], own[3]}); });
    __threadfence();
    __syncthreads();
    int* done = reinterpret_cast<int*>(sums + kSlice * kDim);
    const int pieces = 1 << shared_.piece.halvings;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(done, 1) == pieces - 1)) return false;
    __threadfence();
    for_each_four([](const float* sum, float* own) {
      const float4 four = __ldcg(reinterpret_cast<const float4*>(sum));
      own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
    });
    return true;
  }

  const AttentionProblem& problem_;
  const GradientBuffers& gradients_;
  Shared<kSlice, kDim>& shared_ = SharedMemory<Shared<kSlice, kDim>>();
  const int slice_, batch_, head_;
  const int warpgroup_ = Uniform(threadIdx.x / kWarpgroup);
  int biased_;  // The end of the entries that have a bias, counted from the start of the piece.
  float query_sums_[kChunks][kDim / 2] = {};
};

template <int kSlice, int kDim, typename Sum>
__global__ void __launch_bounds__(kBlockThreads, 1)
    BackwardKernel(const __grid_constant__ AttentionProblem problem,
                   const __grid_constant__ GradientBuffers gradients,
                   const __grid_constant__ BackwardSchedule schedule) {
  const Piece piece = Piece::OfBlock(problem, schedule);
  SliceBackward<kSlice, kDim, Sum>(problem, gradients, piece).Run(piece, schedule.cut_sums);
}

}  // namespace

cudaError_t Backward(const AttentionProblem& problem, const GradientBuffers& gradients,
                     const BackwardSchedule& schedule, cudaStream_t stream) {
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    constexpr int kLargest = kDim > 128 ? 128 : 256;
    const auto launch = [&]<int kSlice>(std::integral_constant<int, kSlice>) {
      return Launch(gradients.bounds == nullptr ? BackwardKernel<kSlice, kDim, float>
                                                : BackwardKernel<kSlice, kDim, __half>,
                    schedule.blocks, kBlockThreads, sizeof(Shared<kSlice, kDim>), stream, problem,
                    gradients, schedule);
    };
    return WithConstant<128, kLargest>(SliceQueries(problem), launch);
  });
}

}  // namespace dsv::kernels::cuda::hopper
