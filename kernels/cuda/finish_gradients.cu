// Converts the backward pass's atomic sums to the bf16 gradients of K and V. A block handles one
// run of 64 keys in one head of K and V, and a thread handles 64 bytes of a key's or a value's
// sums. The thread adds up the sums of all readers, which are the heads of Q that use this head. It
// also adds the key's share of the gradient of each reader's tail (the means of the runs).

#include "kernels/cuda/half_sums.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kThreadBytes = 64;
constexpr int kRowsAtOnce = 16;

// Adds `factor` times 64 bytes of sums to `values`, in the order of the channels.
DSV_DEVICE void AddSums(const char* from, float factor, float (&values)[16]) {
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(from) + lane);
    values[2 * lane] += factor * four.x;
    values[2 * lane + 1] += factor * four.y;
    values[2 * lane + 8] += factor * four.z;
    values[2 * lane + 9] += factor * four.w;
  }
}

// The overload for fp16 sums. An overflowed sum counts as the largest fp16 value; NaN stays NaN.
DSV_DEVICE void AddSums(const char* from, float factor, float (&values)[32]) {
  const __half2 largest = __float2half2_rn(kLargestHalf);
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(from) + lane);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const __half2 sum = reinterpret_cast<const __half2*>(&words)[j];
      const float2 pair = __half22float2(__hmax2_nan(__hmin2_nan(sum, largest), -largest));
      values[8 * j + 2 * lane] += factor * pair.x;
      values[8 * j + 2 * lane + 1] += factor * pair.y;
    }
  }
}

template <int kChannels>
DSV_DEVICE void Store(char* to, const float (&values)[kChannels]) {
  uint32_t words[kChannels / 2];
  Pack(values, words);
#pragma unroll
  for (int i = 0; i < kChannels / 2; i += 4)
    reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
}

// What a thread reads of one head of Q.
struct Reader {
  const char* sums;
  float key_factor, value_factor;
  int head;
};

// Returns how many heads of Q read the block's head of K and V. The whole block must call this.
DSV_DEVICE int FindReaders(const AttentionProblem& problem, const GradientBuffers& gradients,
                           Reader* readers) {
  __shared__ int count;
  if (threadIdx.x + threadIdx.y == 0) {
    count = 0;
    for (int head = 0; head < problem.heads; ++head) {
      if (problem.key_head[head] != blockIdx.y) continue;
      const SumScales scales = SumScales::Of(problem, gradients, blockIdx.z, head);
      readers[count++] = {SumsOf(problem, gradients, blockIdx.z, head), problem.scale / scales.key,
                          1 / scales.value, head};
    }
  }
  __syncthreads();
  return count;
}

template <int kChannels>
__global__ void FinishKernel(const __grid_constant__ AttentionProblem problem,
                             const __grid_constant__ GradientBuffers gradients) {
  __shared__ Reader readers[kMaxHeads];
  const int reader_count = FindReaders(problem, gradients, readers);
  const int run = blockIdx.x, batch = blockIdx.z;
  const bool is_key = threadIdx.x * kChannels < problem.dim;
  const int byte = 2 * (threadIdx.x * kChannels % problem.dim);
  const auto add = [&](const Reader& reader, int row, float share, float(&values)[kChannels]) {
    const char* from = reader.sums + (int64_t{row} * blockDim.x + threadIdx.x) * kThreadBytes;
    AddSums(from, share * (is_key ? reader.key_factor : reader.value_factor), values);
  };

  // The global keys, which every query sees, follow the runs. They are not reordered or averaged.
  const bool global = run >= problem.runs.count;
  const int first_global = problem.grid_keys + (run - problem.runs.count) * kKeyRun;
  const Range places = global ? Range{first_global, min(problem.keys, first_global + int{kKeyRun})}
                              : problem.runs[run];
  const bool has_tail = run < problem.tail_rows, keeps_tail = gradients.tail_key.data != nullptr;
  for (int i = threadIdx.y; has_tail && keeps_tail && i < reader_count; i += kRowsAtOnce) {
    float values[kChannels] = {};
    add(readers[i], problem.keys + run, 1, values);
    Store(RowOf(is_key ? gradients.tail_key : gradients.tail_value, batch, readers[i].head, run) +
              byte,
          values);
  }

  // Each reader orders the keys differently. The block's keys form one run in the first reader's
  // order, so only the other readers need to look up a key's run.
  const RowOrder order = global || reader_count == 0 ? RowOrder(nullptr, 0, 0)
                                                     : KeyOrder(problem, batch, readers[0].head);
  for (int place = places.begin + threadIdx.y; place < places.end; place += kRowsAtOnce) {
    const int row = order[place];
    float values[kChannels] = {};
    for (int i = 0; i < reader_count; ++i) {
      add(readers[i], row, 1, values);
      if (!has_tail || keeps_tail) continue;
      const int own =
          i == 0 ? run : problem.runs.Holding(KeyPlaces(problem, batch, readers[i].head)[row]);
      add(readers[i], problem.keys + own, __frcp_rn((i == 0 ? places : problem.runs[own]).size()),
          values);
    }
    Store(RowOf(is_key ? gradients.key : gradients.value, batch, blockIdx.y, row) + byte, values);
  }
}

}  // namespace

cudaError_t FinishGradients(const AttentionProblem& problem, const GradientBuffers& gradients,
                            cudaStream_t stream) {
  const int runs = problem.runs.count + CeilDiv(problem.keys - problem.grid_keys, kKeyRun);
  return WithConstant<16, 32>(kThreadBytes / gradients.SumBytes(), [&](auto channels) {
    return Launch(FinishKernel<channels.value>, dim3(runs, problem.key_heads, problem.batch),
                  dim3(2 * problem.dim / channels, kRowsAtOnce), 0, stream, problem, gradients);
  });
}

}  // namespace dsv::kernels::cuda
