// Expands a selection's bits into the lists that the attention kernels gather by. One block takes
// one group.

#include <cassert>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/attention_math.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kThreads = 256;

DSV_DEVICE int RoundUp(int entries) { return (entries + kListUnit - 1) / kListUnit * kListUnit; }

__global__ void __launch_bounds__(kThreads)
    ListKeysKernel(const __grid_constant__ AttentionProblem problem, const int64_t* selection) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scratch;

  const int group = blockIdx.x, head = blockIdx.y, batch = blockIdx.z;
  const int64_t index = GroupIndex(problem, batch, head, group);
  if (index == 0 && threadIdx.x < kWorkCounters) problem.work_counters[threadIdx.x] = 0;

  const auto run_length = [&](int run) {
    return min(problem.keys - run * int{kKeyRun}, int{kKeyRun});
  };
  const auto word = [&](int run) -> uint64_t {
    if (run >= problem.runs) return 0;
    return selection[index * problem.runs + run] & (~uint64_t{0} >> (kKeyRun - run_length(run)));
  };

  int own = 0, before, selected;
  for (int run = threadIdx.x; run < problem.runs; run += kThreads) own += __popcll(word(run));
  Scan(scratch).ExclusiveSum(own, before, selected);
  if (selected > problem.lists.capacity[head]) {
    __assert_fail("a group selects more keys than its head's key_counts", __FILE__, __LINE__,
                  "sparse_attention");
  }

  int* entries = ListOf(problem, batch, head, group);
  float* bias = BiasOf(problem, batch, head, group);
  const int length = RoundUp(problem.tail_rows + selected);
  const int first_key = length - selected;
  if (threadIdx.x == 0) problem.lists.extents[index] = {length, RoundUp(first_key)};

  int next = first_key;
  for (int first = 0; first < problem.runs; first += kThreads) {
    const int run = first + threadIdx.x;
    uint64_t bits = word(run);
    if (run < problem.tail_rows) {
      entries[run] = problem.keys + run;
      bias[run] = logf(run_length(run) - __popcll(bits)) / problem.scale;
    }
    int count;
    __syncthreads();
    Scan(scratch).ExclusiveSum(__popcll(bits), before, count);
    for (int* to = entries + next + before; bits != 0; bits &= bits - 1) {
      *to++ = run * int{kKeyRun} + __ffsll(bits) - 1;
    }
    next += count;
  }

  __syncthreads();
  for (int at = problem.tail_rows + threadIdx.x; at < RoundUp(first_key); at += kThreads) {
    bias[at] = at < first_key ? -kInfinity : 0;
    if (at < first_key) entries[at] = selected > 0 ? entries[first_key] : problem.keys;
  }
}

}  // namespace

cudaError_t ListKeys(const AttentionProblem& problem, const int64_t* selection,
                     cudaStream_t stream) {
  return Launch(ListKeysKernel, dim3(problem.groups, problem.heads, problem.batch), kThreads, 0,
                stream, problem, selection);
}

}  // namespace dsv::kernels::cuda
