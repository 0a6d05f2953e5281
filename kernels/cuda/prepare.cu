// What the attention kernels gather by and from: each group's list, expanded from its bits, and the
// tail's means. Listing waits on latency, and averaging and zeroing on bandwidth, so one launch
// overlaps them.

#include <algorithm>
#include <cassert>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/attention_math.cuh"
#include "kernels/cuda/average.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kRun = kKeyRun;

DSV_DEVICE int RoundUp(int entries) { return CeilDiv(entries, kListUnit) * kListUnit; }

DSV_DEVICE int RunLength(const AttentionProblem& problem, int run) {
  return min(problem.grid_keys - run * kRun, kRun);
}

// Takes the whole block.
DSV_DEVICE void ListKeys(const AttentionProblem& problem, const int64_t* selection, int batch,
                         int head, int group) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scratch;
  // Keys pass through here, so that the stores to the list coalesce.
  __shared__ uint16_t found[kThreads * kRun];
  // By run of the tail. The keys in hand are whole cells, so they fill just as many runs.
  __shared__ int taken[kThreads];
  static_assert(kThreads * kRun % kCell == 0);

  const int64_t index = GroupIndex(problem, batch, head, group);
  const auto word = [&](int run) -> uint64_t {
    if (run >= problem.runs) return 0;
    return selection[index * problem.runs + run] &
           (~uint64_t{0} >> (kRun - RunLength(problem, run)));
  };

  int own = 0, before, selected;
  for (int run = threadIdx.x; run < problem.runs; run += kThreads) own += __popcll(word(run));
  Scan(scratch).ExclusiveSum(own, before, selected);
  if (selected > problem.lists.capacity[head]) {
    __assert_fail("a group selects more keys than its head's key_counts", __FILE__, __LINE__,
                  "sparse_attention");
  }

  const int global_keys = problem.keys - problem.grid_keys;
  const auto is_seen = [&](int key) -> int {
    return key < global_keys && problem.global_mask[int64_t{batch} * global_keys + key];
  };
  for (int first = 0; first < global_keys; first += kThreads)
    selected += __syncthreads_count(is_seen(first + threadIdx.x));

  int* entries = ListOf(problem, batch, head, group);
  float* bias = BiasOf(problem, batch, head, group);
  const int length = RoundUp(problem.tail_rows + selected);
  const int first_key = length - selected;
  if (threadIdx.x == 0) problem.lists.extents[index] = {length, RoundUp(first_key)};

  const bool reordered = problem.key_places != nullptr;
  const RowOrder places(problem.key_places, HeadIndex(problem, batch, head), problem.grid_keys);
  int next = first_key;
  for (int first = 0, count; first < problem.runs; first += kThreads, next += count) {
    const int run = first + threadIdx.x;
    const uint64_t bits = word(run);
    taken[threadIdx.x] = reordered ? 0 : __popcll(bits);
    __syncthreads();
    Scan(scratch).ExclusiveSum(__popcll(bits), before, count);
#pragma unroll
    for (int shift = 0; shift < kRun; shift += 32) {
      for (uint32_t left = bits >> shift; left != 0; left &= left - 1) {
        found[before++] = threadIdx.x * kRun + shift + __ffs(left) - 1;
      }
    }
    __syncthreads();
    for (int at = threadIdx.x; at < count; at += kThreads) {
      const int key = first * kRun + found[at];
      entries[next + at] = key;
      if (reordered) atomicAdd(&taken[static_cast<unsigned>(places[key]) / kRun % kThreads], 1);
    }
    __syncthreads();
    if (run < problem.tail_rows) {
      entries[run] = problem.keys + run;
      bias[run] = logf(RunLength(problem, run) - taken[threadIdx.x]) / problem.scale;
    }
  }
  for (int first = 0, count; first < global_keys; first += kThreads, next += count) {
    const int key = first + threadIdx.x;
    __syncthreads();
    Scan(scratch).ExclusiveSum(is_seen(key), before, count);
    if (is_seen(key)) entries[next + before] = problem.grid_keys + key;
  }

  __syncthreads();
  for (int at = problem.tail_rows + threadIdx.x; at < RoundUp(first_key); at += kThreads) {
    bias[at] = at < first_key ? -kInfinity : 0;
    if (at < first_key) entries[at] = selected > 0 ? entries[first_key] : problem.keys;
  }
}

__host__ DSV_DEVICE int AveragingBlocks(const AttentionProblem& problem) {
  return problem.computes_tail ? CeilDiv(2 * problem.runs, kWarps) : 0;
}

// The block's share of its head's sums.
DSV_DEVICE void Zero(const AttentionProblem& problem, float* sums, int batch, int head) {
  const int64_t fours = int64_t{problem.keys + problem.tail_rows} * problem.dim / 2;
  float4* own = reinterpret_cast<float4*>(sums) + HeadIndex(problem, batch, head) * fours;
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < fours; at += gridDim.x * kThreads)
    own[at] = {};
}

__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ AttentionProblem problem, const int64_t* selection,
                  float* sums) {
  const int head = blockIdx.y, batch = blockIdx.z;
  if (sums != nullptr) Zero(problem, sums, batch, head);
  if (blockIdx.x >= problem.groups + AveragingBlocks(problem)) return;
  if (blockIdx.x + head + batch == 0 && threadIdx.x == 0) *problem.shared_counter = 0;
  if (blockIdx.x < problem.groups) return ListKeys(problem, selection, batch, head, blockIdx.x);

  const int task = (blockIdx.x - problem.groups) * kWarps + threadIdx.x / 32;
  if (task / 2 >= problem.runs) return;
  Average<kRun>(task % 2 ? problem.value : problem.key, KeyOrder(problem, batch, head),
                task % 2 ? problem.tail_value : problem.tail_key, problem.grid_keys, problem.dim,
                batch, head, task / 2);
}

}  // namespace

cudaError_t Prepare(const AttentionProblem& problem, const int64_t* selection, float* sums,
                    cudaStream_t stream) {
  // A part of a head has few groups, but all of the keys to zero.
  const int zeroing_blocks = sums == nullptr ? 0 : CeilDiv(problem.keys, 4 * kRun);
  return Launch(PrepareKernel,
                dim3(std::max(problem.groups + AveragingBlocks(problem), zeroing_blocks),
                     problem.heads, problem.batch),
                kThreads, 0, stream, problem, selection, sums);
}

}  // namespace dsv::kernels::cuda
