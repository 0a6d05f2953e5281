// Sparse attention's forward pass; cuda/attention.h defines the terms. A work item is 128 queries.
// Each of two consumer warpgroups holds 64 of them in registers, while their list of keys streams
// past in tiles of 128. A consumer starts a tile's logits together with the previous tile's
// weighted sum, and takes the softmax while that sum and the other consumer's products run. The
// tail's slope matrix is streamed after the list, as extra tiles of values.
//
// With a head dimension of 128, a consumer thread uses 32 registers for queries, 64 for logits, 32
// for weights and 64 for the output. A head dimension of 256 leaves less room, so the queries then
// stay in shared memory and the tiles are halved.

#include <algorithm>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::hopper {
namespace {

constexpr int kBlockQueries = 2 * kProductRows;

__host__ DSV_DEVICE int QueryBlocksPerHead(const AttentionProblem& problem) {
  return problem.groups * (problem.group_size / kBlockQueries);
}

__host__ DSV_DEVICE int QueryBlocks(const AttentionProblem& problem) {
  return problem.batch * problem.heads * QueryBlocksPerHead(problem);
}

template <int kDim>
struct KeyStream {
  static constexpr bool kWide = kDim > 128;
  static constexpr int kTileKeys = kWide ? kListUnit / 2 : kListUnit;
  static constexpr int kStages = kWide ? 2 : 3;
  static constexpr int kSlopeRows = std::min(kDim, kTileKeys);
  using KeyTile = Tile<kTileKeys, kDim>;
  using Position = Cursor<kStages>;

  std::conditional_t<kWide, Tile<kProductRows, kDim>, char> queries[2];  // One for each consumer.
  KeyTile keys[kStages];
  KeyTile values[kStages];
  alignas(16) float bias[kStages][kTileKeys];  // Guarded by `key_ring`.
  Ring<kStages> key_ring;
  Ring<kStages> value_ring;
  WorkQueue queue;

  DSV_DEVICE void Init() {
    key_ring.Init();
    value_ring.Init();
    queue.Init();
  }

  // The main loop of the producer warpgroup.
  DSV_DEVICE void Produce(const AttentionProblem& problem) {
    Position at;
    const auto describe = [&](int index) { return Describe(problem, index); };
    queue.Produce(problem.shared_counter, describe, [&](const Work& work) {
      if (const int place = work.first_query + threadIdx.x; place < work.end_query) {
        const int row = QueryOrder(problem, work.batch, work.head)[place];
        PrefetchRow<kDim>(RowOf(problem.query, work.batch, work.head, row));
      }
      const auto key_rows = EntryRows::OfKeys(problem, work.batch, work.head);
      const auto value_rows = EntryRows::OfValues(problem, work.batch, work.head);
      const int* list = ListOf(problem, work.batch, work.head, work.group);
      for (int entry = 0; entry < work.end; entry += kTileKeys) {
        int entries[KeyTile::kRowsPerThread];
        LoadEntries(list + entry, entries);
        key_ring.WaitUntilEmpty(at);
        keys[at.slot].Gather(key_rows, entries, entry < work.biased);
        if (entry < work.biased && threadIdx.x < kTileKeys / 4) {
          Copy16(SharedAddress(&bias[at.slot][4 * threadIdx.x]),
                 BiasOf(problem, work.batch, work.head, work.group) + entry + 4 * threadIdx.x);
        }
        key_ring.Fill(at);
        value_ring.WaitUntilEmpty(at);
        values[at.slot].Gather(value_rows, entries, entry < work.biased);
        value_ring.Fill(at);
        at.Advance();
      }
      if (problem.tail_gains != nullptr && work.end > 0) ProduceSlope(problem, work, at);
    });
  }

 private:
  // The slope uses only value buffers. The key ring advances too, to keep both rings in step.
  DSV_DEVICE void ProduceSlope(const AttentionProblem& problem, const Work& work, Position& at) {
    const int end = (SegmentOf(problem, work.group).index + 1) * kDim;
    for (int row = end - kDim; row < end; row += kSlopeRows, at.Advance()) {
      key_ring.WaitUntilEmpty(at);
      key_ring.Fill(at);
      value_ring.WaitUntilEmpty(at);
      values[at.slot].Load(problem.slopes, RowOrder(nullptr, 0, 0), work.batch, work.head, row,
                           end);
      value_ring.Fill(at);
    }
  }

  // A head's work items are consecutive, so that its keys and values stay in L2.
  static DSV_DEVICE Work Describe(const AttentionProblem& problem, int index) {
    if (index >= QueryBlocks(problem)) return {.batch = -1};
    const int in_head = index % QueryBlocksPerHead(problem) * kBlockQueries;
    index /= QueryBlocksPerHead(problem);
    const int batch = index % problem.batch;
    const int head = problem.heads_longest_first[index / problem.batch];
    const int group = in_head / problem.group_size;
    const ListExtent extent = ExtentOf(problem, batch, head, group);
    const int first_query = extent.places.begin + in_head % problem.group_size;
    const int end = first_query < extent.places.end ? extent.length : 0;
    return {batch, head, group, first_query, extent.places.end, end, extent.biased};
  }
};

// The whole consumer warpgroup must call this.
template <int kDim>
DSV_DEVICE void LoadQueries(const AttentionProblem& problem, const Work& work, int consumer,
                            Tile<kProductRows, kDim>& tile) {
  const auto meet = [&] { cutlass::arch::NamedBarrier::sync(kWarpgroup, consumer); };
  meet();
  tile.Load(problem.query, QueryOrder(problem, work.batch, work.head), work.batch, work.head,
            work.first_query + consumer * kProductRows, work.end_query);
  WaitForCopies();
  cutlass::arch::fence_view_async_shared();
  meet();
}

// Adds the tail's first-order term: the queries, times the tail's total weight, times the slope.
template <int kDim>
DSV_DEVICE void AddSlope(const AttentionProblem& problem, KeyStream<kDim>& stream,
                         const QueryPair& pair, const uint32_t (&queries)[kDim / 4], float2 totals,
                         float (&output)[kDim / 2], typename KeyStream<kDim>::Position& at) {
  constexpr int kRows = KeyStream<kDim>::kSlopeRows;
  for (int channel = 0; channel < kDim; channel += kRows, at.Advance()) {
    uint32_t weights[kRows / 4];
    if constexpr (KeyStream<kDim>::kWide) {
      LoadFragment(weights, [&](int half, int piece) {
        return pair.Read(problem.query, half, channel / 32 + piece);
      });
    }
    ScaleRows(KeyStream<kDim>::kWide ? weights : queries, totals, weights);
    stream.key_ring.WaitUntilFull(at);
    stream.key_ring.Release(at);
    stream.value_ring.WaitUntilFull(at);
    Pin(output);
    StartWeightedSum(output, weights, stream.values[at.slot].From(0));
    WaitForProducts<0>(output, weights);
    stream.value_ring.Release(at);
  }
}

template <int kDim>
DSV_DEVICE void Attend(const AttentionProblem& problem, KeyStream<kDim>& stream, const Work& work,
                       int consumer, typename KeyStream<kDim>::Position& at) {
  constexpr int kTileKeys = KeyStream<kDim>::kTileKeys;
  const QueryPair pair{problem, work.batch, work.head,
                       work.first_query + consumer * kProductRows + ProductRow(), work.end_query};
  RunningSoftmax softmax;
  float output[kDim / 2] = {};

  if (work.end > 0) {
    uint32_t queries[kDim / 4];
    float logits[kTileKeys / 2];
    uint32_t weights[kTileKeys / 4];
    if constexpr (KeyStream<kDim>::kWide) {
      LoadQueries(problem, work, consumer, stream.queries[consumer]);
    } else {
      pair.Load(problem.query, queries);
      Pin(queries);
    }

    const auto start_logits = [&] {
      if constexpr (KeyStream<kDim>::kWide) {
        StartDotProducts(logits, stream.queries[consumer].From(0), stream.keys[at.slot].From(0));
      } else {
        StartDotProducts(logits, queries, stream.keys[at.slot].From(0));
      }
    };
    const auto take_logits = [&](int entry) {
      if (entry < work.biased) AddBias(logits, stream.bias[at.slot]);
      stream.key_ring.Release(at);
      softmax.Advance(logits, problem.scale * kLog2E);
      if (entry < work.biased) softmax.CountTail(logits, work.biased - entry);
      Pin(logits);
      // This wait contains a loop, which also stops the assembler from moving the softmax after the
      // wait for the matrix products.
      auto next = at;
      if (entry + kTileKeys < work.end) next.Advance(), stream.key_ring.WaitUntilFull(next);
    };

    stream.key_ring.WaitUntilFull(at);
    start_logits();
    WaitForProducts<0>(logits);
    take_logits(0);
    Pack(logits, weights);

    for (int entry = kTileKeys; entry < work.end; entry += kTileKeys) {
      const auto last = at;
      at.Advance();
      Pin(output);
      start_logits();
      stream.value_ring.WaitUntilFull(last);
      StartWeightedSum(output, weights, stream.values[last.slot].From(0));

      WaitForProducts<1>(logits);
      take_logits(entry);
      WaitForProducts<0>(output, weights);
      stream.value_ring.Release(last);
      softmax.Rescale(output);
      Pack(logits, weights);
    }

    stream.value_ring.WaitUntilFull(at);
    Pin(output);
    StartWeightedSum(output, weights, stream.values[at.slot].From(0));
    WaitForProducts<0>(output, weights);
    stream.value_ring.Release(at);
    at.Advance();
    if (problem.tail_gains != nullptr)
      AddSlope(problem, stream, pair, queries, softmax.TailTotals(), output, at);
  }
  softmax.Store(problem, pair, output);
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    ForwardKernel(const __grid_constant__ AttentionProblem problem) {
  auto& stream = SharedMemory<KeyStream<kDim>>();
  if (threadIdx.x == 0) stream.Init();
  Specialise([&] { stream.Produce(problem); },
             [&](int consumer) {
               typename KeyStream<kDim>::Position at;
               stream.queue.Consume(
                   [&](const Work& work) { Attend(problem, stream, work, consumer, at); });
             });
}

}  // namespace

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream) {
  return WithDim(problem.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return Launch(ForwardKernel<kDim>, std::min(QueryBlocks(problem), problem.multiprocessors),
                  kThreads, sizeof(KeyStream<kDim>), stream, problem);
  });
}

}  // namespace dsv::kernels::cuda::hopper
