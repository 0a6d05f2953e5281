// The queries' gradient, in the forward's shape: it needs no atomics. Consumers take each tile in
// two halves. The producer zeroes the key and value sums as it goes, which hides that traffic.
//
// Registers of a consumer thread: queries 32, output gradient 32, logits 32, their gradient 32 and
// 16 packed, result 64.

#include <algorithm>

#include "kernels/cuda/hopper/key_stream.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::hopper {
namespace {

constexpr int kHalfKeys = kTileKeys / 2;
// A quarter more than an even spread of the sums over the tiles needs, at a tenth of the keys.
constexpr int kZeroStoresPerTile = 4;

// Zeroes this block's share of the sums, a little at a time.
class Zeroer {
 public:
  DSV_DEVICE Zeroer(const AttentionProblem& problem, const GradientBuffers& gradients)
      : problem_(problem), gradients_(gradients) {}

  DSV_DEVICE bool Step() {
    constexpr int kRowsPerStep = kZeroStoresPerTile * kWarpgroup * 4 / (2 * kDim);
    const int64_t rows =
        int64_t{problem_.batch} * problem_.heads * (problem_.keys + problem_.tail_rows);
    const int64_t first = (int64_t{steps_} * gridDim.x + blockIdx.x) * kRowsPerStep;
    if (first >= rows) return false;
    ++steps_;
    float4* to = reinterpret_cast<float4*>(gradients_.sums + first * 2 * kDim) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kZeroStoresPerTile; ++i) {
      if (first + (i * kWarpgroup + threadIdx.x) / (kDim / 2) < rows)
        __stcs(to + i * kWarpgroup, float4{});
    }
    return true;
  }

 private:
  const AttentionProblem& problem_;
  const GradientBuffers& gradients_;
  int steps_ = 0;
};

template <bool kTurns>
DSV_DEVICE void Differentiate(const AttentionProblem& problem, const GradientBuffers& gradients,
                              KeyStream& stream, const Work& work, int consumer, const Turns& turns,
                              KeyStream::Position& at) {
  const QueryPair pair = QueriesOf(problem, work, consumer);
  uint32_t queries[kDim / 4], upstream[kDim / 4];
  const auto statistics = QueryStatistics::Publish<kDim>(problem, gradients, pair);
  pair.Load(problem.query, queries);
  pair.Load(gradients.output, upstream);
  float result[kDim / 2] = {};
  Pin(queries), Pin(upstream), Pin(result);

  KeyStream::Position last;
  if (work.end > 0) stream.key_ring.WaitUntilFull(at), stream.value_ring.WaitUntilFull(at);
  if (kTurns) turns.Wait();
  for (int entry = 0; entry < work.end; entry += kTileKeys) {
    float logits[kHalfKeys / 2], gradient[kHalfKeys / 2];
    uint32_t packed[kHalfKeys / 4];
    KeyStream::Position next = at;
    next.Advance();
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kHalfKeys) {
      const auto keys = stream.keys[at.slot].From(row);
      StartDotProducts(logits, queries, keys);
      // Frees the last half's packed gradient before its registers are needed again.
      WaitForProducts<1>();
      StartDotProducts(gradient, upstream, stream.values[at.slot].From(row));
      if (kTurns) turns.Pass();
      if (row == 0 && entry > 0) stream.key_ring.Release(last);
      WaitForProducts<1>(logits);
      if (entry < work.biased) AddBias(logits, stream.bias[at.slot] + row);
      statistics.ToProbabilities(logits, problem.scale * kLog2E);
      Pin(logits);
      // This wait's loop also stops the assembler from putting the exponentials after the
      // products'.
      if (entry + kTileKeys < work.end)
        (row == 0 ? stream.key_ring : stream.value_ring).WaitUntilFull(next);
      WaitForProducts<0>(gradient);
      statistics.ToLogitGradient(gradient, logits);
      Pack(gradient, packed);
      if (kTurns) turns.Wait();
      StartWeightedSum(result, packed, keys);
    }
    stream.value_ring.Release(at);
    last = at;
    at = next;
  }
  if (kTurns) turns.Pass();
  WaitForProducts<0>(result);
  if (work.end > 0) stream.key_ring.Release(last);
  pair.Store(gradients.query, result, {problem.scale, problem.scale});
}

template <bool kTurns>
__global__ void __launch_bounds__(kThreads, 1)
    QueryGradientKernel(const __grid_constant__ AttentionProblem problem,
                        const __grid_constant__ GradientBuffers gradients) {
  KeyStream& stream = SharedMemory<KeyStream>();
  if (threadIdx.x == 0) stream.Init();
  Specialise(
      [&] {
        Zeroer zeroer(problem, gradients);
        const auto prefetch = [&](const Work& work) {
          PrefetchQueries(problem, problem.query, work);
          PrefetchQueries(problem, problem.output, work);
          PrefetchQueries(problem, gradients.output, work);
        };
        stream.Produce(problem, prefetch, [&] { zeroer.Step(); });
        while (zeroer.Step()) {
        }
      },
      [&](int consumer) {
        const Turns turns(consumer);
        KeyStream::Position at;
        stream.queue.Consume([&](const Work& work) {
          Differentiate<kTurns>(problem, gradients, stream, work, consumer, turns, at);
        });
        turns.End();
      });
}

}  // namespace

cudaError_t QueryGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                          cudaStream_t stream) {
  // Blocks with no queries still help to zero.
  return Launch(Tune("DQ_TURNS", 0) ? QueryGradientKernel<true> : QueryGradientKernel<false>,
                problem.multiprocessors, kThreads, sizeof(KeyStream), stream, problem, gradients);
}

}  // namespace dsv::kernels::cuda::hopper
