// Turns the fp32 sums into the keys' and values' bf16 gradients. A block takes one run of keys, and
// a thread 16 channels of a key or of a value.

#include "kernels/cuda/attention_math.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kChannels = 16;
constexpr int kRowsAtOnce = 16;

DSV_DEVICE void LoadSums(const float* from, float (&values)[kChannels]) {
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(from) + lane);
    values[2 * lane] = four.x;
    values[2 * lane + 1] = four.y;
    values[2 * lane + 8] = four.z;
    values[2 * lane + 9] = four.w;
  }
}

DSV_DEVICE void StoreScaled(char* to, const float (&values)[kChannels], float scale) {
  uint32_t words[kChannels / 2];
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i)
    words[i] = PackPair(values[2 * i] * scale, values[2 * i + 1] * scale);
  reinterpret_cast<uint4*>(to)[0] = {words[0], words[1], words[2], words[3]};
  reinterpret_cast<uint4*>(to)[1] = {words[4], words[5], words[6], words[7]};
}

__global__ void FinishKernel(const __grid_constant__ AttentionProblem problem,
                             const __grid_constant__ GradientBuffers gradients) {
  const int run = blockIdx.x, head = blockIdx.y, batch = blockIdx.z;
  const int column = threadIdx.x * kChannels;
  const bool is_key = column < problem.dim;
  const int byte = 2 * (column % problem.dim);
  const float scale = is_key ? problem.scale : 1;
  const float* sums = SumsOf(problem, gradients, batch, head) + column;
  const int64_t row_floats = 2 * problem.dim;
  const int first = run * int{kKeyRun};
  const int end = min(problem.keys, first + int{kKeyRun});
  const bool has_tail = run < problem.tail_rows;

  float tail[kChannels] = {};
  float tail_share = has_tail ? 1.0f / (min(end, problem.grid_keys) - first) : 0;
  if (has_tail) LoadSums(sums + (problem.keys + run) * row_floats, tail);
  if (has_tail && gradients.tail_key.data != nullptr) {
    const Rows& rows = is_key ? gradients.tail_key : gradients.tail_value;
    if (threadIdx.y == 0) StoreScaled(RowOf(rows, batch, head, run) + byte, tail, scale);
    tail_share = 0;
  }

  const Rows& rows = is_key ? gradients.key : gradients.value;
  const RowOrder order = KeyOrder(problem, batch, head);
  for (int place = first + threadIdx.y; place < end; place += kRowsAtOnce) {
    const int row = place < problem.grid_keys ? order[place] : place;
    float values[kChannels];
    LoadSums(sums + row * row_floats, values);
    if (row < problem.grid_keys) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) values[i] = fmaf(tail[i], tail_share, values[i]);
    }
    StoreScaled(RowOf(rows, batch, head, row) + byte, values, scale);
  }
}

}  // namespace

cudaError_t FinishGradients(const AttentionProblem& problem, const GradientBuffers& gradients,
                            cudaStream_t stream) {
  return Launch(FinishKernel, dim3(CeilDiv(problem.keys, kKeyRun), problem.heads, problem.batch),
                dim3(2 * problem.dim / kChannels, kRowsAtOnce), 0, stream, problem, gradients);
}

}  // namespace dsv::kernels::cuda
