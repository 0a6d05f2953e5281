// The forward pass. On its turn a consumer starts the next tile's logits and the last tile's
// weighted sum; it then does its softmax while the other consumer's products run.
//
// Registers of a consumer thread: queries 32, logits 64, weights 32, output 64.

#include <algorithm>

#include "kernels/cuda/hopper/key_stream.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::hopper {
namespace {

template <bool kTurns>
DSV_DEVICE void Attend(const AttentionProblem& problem, KeyStream& stream, const Work& work,
                       int consumer, const Turns& turns, KeyStream::Position& at) {
  const QueryPair pair = QueriesOf(problem, work, consumer);
  RunningSoftmax softmax(problem.scale);
  float output[kDim / 2] = {};

  if (work.end > 0) {
    uint32_t queries[kDim / 4];
    float logits[kTileKeys / 2];
    uint32_t weights[kTileKeys / 4];
    pair.Load(problem.query, queries);
    Pin(queries);

    const auto take_logits = [&](int entry) {
      if (entry < work.biased) AddBias(logits, stream.bias[at.slot]);
      stream.key_ring.Release(at);
      softmax.Advance(logits);
      Pin(logits);
      // This wait's loop also stops the assembler from putting the softmax after the products'.
      KeyStream::Position next = at;
      if (entry + kTileKeys < work.end) next.Advance(), stream.key_ring.WaitUntilFull(next);
    };

    stream.key_ring.WaitUntilFull(at);
    StartDotProducts(logits, queries, stream.keys[at.slot].From(0));
    WaitForProducts<0>(logits);
    take_logits(0);
    Pack(logits, weights);

    for (int entry = kTileKeys; entry < work.end; entry += kTileKeys) {
      const KeyStream::Position last = at;
      at.Advance();
      Pin(output);
      if (kTurns) turns.Wait();
      StartDotProducts(logits, queries, stream.keys[at.slot].From(0));
      stream.value_ring.WaitUntilFull(last);
      StartWeightedSum(output, weights, stream.values[last.slot].From(0));
      if (kTurns) turns.Pass();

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
  }
  softmax.Store(problem, pair, output);
}

template <bool kTurns>
__global__ void __launch_bounds__(kThreads, 1)
    ForwardKernel(const __grid_constant__ AttentionProblem problem) {
  KeyStream& stream = SharedMemory<KeyStream>();
  if (threadIdx.x == 0) stream.Init();
  Specialise(
      [&] {
        stream.Produce(
            problem, [&](const Work& work) { PrefetchQueries(problem, problem.query, work); },
            [] {});
      },
      [&](int consumer) {
        const Turns turns(consumer);
        KeyStream::Position at;
        stream.queue.Consume(
            [&](const Work& work) { Attend<kTurns>(problem, stream, work, consumer, turns, at); });
        turns.End();
      });
}

}  // namespace

cudaError_t Forward(const AttentionProblem& problem, cudaStream_t stream) {
  return Launch(Tune("FWD_TURNS", 1) ? ForwardKernel<true> : ForwardKernel<false>,
                std::min(QueryBlocks(problem), problem.multiprocessors), kThreads,
                sizeof(KeyStream), stream, problem);
}

}  // namespace dsv::kernels::cuda::hopper
