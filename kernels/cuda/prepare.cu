// Prepares the attention kernels' inputs, which attention.h describes. It expands each query
// group's bit mask into a list of keys, computes the tail's means, and zeroes the gradient sums.
// Listing is latency-bound and the other two are bandwidth-bound, so one launch overlaps them.

#include <algorithm>
#include <cassert>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/average.cuh"
#include "kernels/cuda/half_sums.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kRun = kKeyRun;

DSV_DEVICE int RoundUp(int entries) { return CeilDiv(entries, kListUnit) * kListUnit; }

// Writes one group's list. The whole block must call it.
class Lister {
 public:
  DSV_DEVICE Lister(const AttentionProblem& problem, const int64_t* selection, int batch, int head,
                    int group)
      : problem_(problem),
        segment_(SegmentOf(problem, group)),
        words_(selection + GroupIndex(problem, batch, head, group) * problem.words),
        entries_(ListOf(problem, batch, head, group)),
        bias_(BiasOf(problem, batch, head, group)),
        batch_(batch),
        head_(head),
        group_(group) {}

  DSV_DEVICE ListExtent Run() {
    const int tail_rows = problem_.tail_rows > 0 ? segment_.runs : 0;
    for (int at = threadIdx.x; 4 * at < tail_rows; at += kThreads) Taken()[at] = 0;
    const int keys = CountKeys();
    const int length = RoundUp(tail_rows + keys);
    const int first_key = length - keys;
    const ListExtent extent = {segment_.PlacesOf(group_, problem_.group_size), length, first_key};
    if (threadIdx.x == 0)
      problem_.lists.extents[GroupIndex(problem_, batch_, head_, group_)] = extent;

    next_key_ = first_key;
    for (int span = 0; span < segment_.span_count; ++span) ListSpan(segment_.spans[span]);
    ListGlobalKeys();
    __syncthreads();
    for (int at = tail_rows + threadIdx.x; at < RoundUp(first_key); at += kThreads) {
      bias_[at] = at < first_key ? -kInfinity : 0;
      if (at < first_key) entries_[at] = entries_[keys > 0 ? first_key : 0];
    }
    return extent;
  }

 private:
  // Returns the sum of `count` over earlier threads, and sets `total` to the sum over all threads.
  static DSV_DEVICE int SumBefore(int count, int& total) {
    using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage scratch;
    int before;
    __syncthreads();
    Scan(scratch).ExclusiveSum(count, before, total);
    return before;
  }

  // Returns an array of bytes that count the selected keys in each visible run of 64 keys.
  static DSV_DEVICE uint32_t* Taken() {
    extern __shared__ uint32_t taken[];
    return taken;
  }

  // Returns the bits of one word of the selection that lie in `keys`.
  DSV_DEVICE uint64_t Bits(Range keys, int word) const {
    if (word * kRun >= keys.end) return 0;
    return words_[word] & ~uint64_t{0} << max(0, keys.begin - word * kRun) &
           ~uint64_t{0} >> max(0, (word + 1) * kRun - keys.end);
  }

  DSV_DEVICE int GlobalKeys() const { return problem_.keys - problem_.grid_keys; }
  DSV_DEVICE bool IsSeen(int global_key) const {
    return global_key < GlobalKeys() &&
           problem_.global_mask[int64_t{batch_} * GlobalKeys() + global_key];
  }

  // Counts the selected keys and the global ones.
  DSV_DEVICE int CountKeys() const {
    int own = 0, total;
    for (int span = 0; span < segment_.span_count; ++span) {
      const Range keys = segment_.spans[span].keys;
      for (int word = keys.begin / kRun + threadIdx.x; word * kRun < keys.end; word += kThreads)
        own += __popcll(Bits(keys, word));
    }
    SumBefore(own, total);
    if (total > problem_.lists.capacity[head_]) {
      __assert_fail("a group selects more keys than its head's key_counts", __FILE__, __LINE__,
                    "sparse_attention");
    }
    for (int first = 0; first < GlobalKeys(); first += kThreads)
      total += __syncthreads_count(IsSeen(first + threadIdx.x));
    return total;
  }

  // Lists the selected keys in one visible range, and the tail's entries for that range.
  DSV_DEVICE void ListSpan(const VisibleSpan span) {
    // Keys are staged here, so that the stores to the list coalesce.
    __shared__ uint16_t found[kThreads * kRun];
    const RowOrder places = KeyPlaces(problem_, batch_, head_);
    const int run_to_entry = next_run_ - span.runs.begin;
    for (int first = span.keys.begin / kRun, count; first * kRun < span.keys.end;
         first += kThreads, next_key_ += count) {
      const uint64_t bits = Bits(span.keys, first + threadIdx.x);
      int before = SumBefore(__popcll(bits), count);
#pragma unroll
      for (int shift = 0; shift < kRun; shift += 32) {
        for (uint32_t left = bits >> shift; left != 0; left &= left - 1) {
          found[before++] = threadIdx.x * kRun + shift + __ffs(left) - 1;
        }
      }
      __syncthreads();
      for (int at = threadIdx.x; at < count; at += kThreads) {
        const int key = first * kRun + found[at];
        entries_[next_key_ + at] = key;
        if (problem_.tail_rows == 0) continue;
        const unsigned entry = problem_.runs.Holding(places[key]) + run_to_entry;
        atomicAdd(Taken() + entry / 4, 1u << entry % 4 * 8);
      }
    }
    if (problem_.tail_rows == 0) return;
    const TailGains gains = GainsOf(problem_, batch_, head_, segment_.index);
    __syncthreads();
    for (int run = span.runs.begin + threadIdx.x; run < span.runs.end; run += kThreads) {
      const int taken = reinterpret_cast<const uint8_t*>(Taken())[run + run_to_entry];
      entries_[run + run_to_entry] = problem_.keys + run;
      const float length = problem_.runs[run].size(), left = length - taken;
      const float bias = logf(left) + gains.lift + gains.power * __logf(max(left, 1.0f) / length);
      bias_[run + run_to_entry] = bias / problem_.scale;
    }
    next_run_ += span.runs.size();
  }

  DSV_DEVICE void ListGlobalKeys() {
    for (int first = 0, count; first < GlobalKeys(); first += kThreads, next_key_ += count) {
      const int key = first + threadIdx.x;
      const int before = SumBefore(IsSeen(key), count);
      if (IsSeen(key)) entries_[next_key_ + before] = problem_.grid_keys + key;
    }
  }

  const AttentionProblem& problem_;
  const QuerySegment& segment_;
  const int64_t* words_;
  int* entries_;
  float* bias_;
  const int batch_, head_, group_;
  int next_key_, next_run_ = 0;  // The list positions of the next key and the next run.
};

// Adds the sum of the squares of a row's channels to `total`. One whole warp must call it.
DSV_DEVICE void AddSquares(const char* row, int dim, float* total) {
  float values[8] = {}, sum = 0;
  if (8 * Lane() < dim) Unpack(__ldg(reinterpret_cast<const uint4*>(row) + Lane()), values);
  for (const float value : values) sum += value * value;
  for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (Lane() == 0) atomicAdd(total, sum);
}

// Adds one group's part to its head's bounds. The whole block must call it; `dim` must divide 256.
DSV_DEVICE void AddToBounds(const AttentionProblem& problem, const GradientBuffers& gradients,
                            int batch, int head, int group, ListExtent extent) {
  static_assert(kSampledRows == kWarps);
  GradientBounds& bounds = gradients.bounds[HeadIndex(problem, batch, head)];
  const RowOrder order = QueryOrder(problem, batch, head);
  const int warp = threadIdx.x / 32, row_lanes = problem.dim / 8;
  float sizes[8] = {};
#pragma unroll 4
  for (int place = extent.places.begin + threadIdx.x / row_lanes; place < extent.places.end;
       place += kThreads / row_lanes) {
    float values[8];
    const char* row = RowOf(gradients.output, batch, head, order[place]);
    Unpack(__ldg(reinterpret_cast<const uint4*>(row) + threadIdx.x % row_lanes), values);
    for (int i = 0; i < 8; ++i) sizes[i] += fabsf(values[i]);
  }
  // Taking each thread's largest channel only loosens the bound a little.
  float size = 0;
  for (const float channel : sizes) size = fmaxf(size, channel);
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, size, distance);
    size = distance < row_lanes ? fmaxf(size, other) : size + other;
  }
  if (Lane() == 0) atomicAdd(&bounds.upstream, size);

  const int place = extent.places.begin + warp * extent.places.size() / kWarps;
  AddSquares(RowOf(problem.query, batch, head, order[place]), problem.dim, &bounds.query_squares);
  __syncthreads();
  if (extent.length == 0) return;
  const int entry =
      ListOf(problem, batch, head, group)[extent.length - 1 - warp * (extent.length / kWarps)];
  // The tail's means may not be written yet, so use an output row, which is also a mean of values.
  const char* value = entry < problem.keys
                          ? RowOf(problem.value, batch, problem.key_head[head], entry)
                          : RowOf(problem.output, batch, head, order[place]);
  AddSquares(value, problem.dim, &bounds.value_squares);
}

__host__ DSV_DEVICE int AveragingBlocks(const AttentionProblem& problem) {
  return problem.computes_tail ? CeilDiv(2 * problem.runs.count, kWarps) : 0;
}

// Zeroes this block's share of the head's gradient sums.
DSV_DEVICE void Zero(const AttentionProblem& problem, const GradientBuffers& gradients, int batch,
                     int head) {
  const int64_t pieces =
      int64_t{problem.keys + problem.tail_rows} * problem.dim * gradients.SumBytes() / 8;
  uint4* own = reinterpret_cast<uint4*>(SumsOf(problem, gradients, batch, head));
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < pieces; at += gridDim.x * kThreads)
    own[at] = {};
}

__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ AttentionProblem problem, const int64_t* selection,
                  const __grid_constant__ GradientBuffers gradients) {
  const int head = blockIdx.y, batch = blockIdx.z;
  if (gradients.sums != nullptr) Zero(problem, gradients, batch, head);
  if (blockIdx.x >= problem.groups + AveragingBlocks(problem)) return;
  if (blockIdx.x + head + batch == 0 && threadIdx.x == 0) *problem.shared_counter = 0;
  if (blockIdx.x < problem.groups) {
    const ListExtent extent = Lister(problem, selection, batch, head, blockIdx.x).Run();
    if (gradients.bounds != nullptr)
      AddToBounds(problem, gradients, batch, head, blockIdx.x, extent);
    return;
  }

  const int task = (blockIdx.x - problem.groups) * kWarps + threadIdx.x / 32, run = task / 2;
  if (run >= problem.runs.count) return;
  Average<kRun>(task % 2 ? problem.value : problem.key, batch, problem.key_head[head],
                KeyOrder(problem, batch, head), problem.runs[run], problem.dim,
                RowOf(task % 2 ? problem.tail_value : problem.tail_key, batch, head, run));
}

}  // namespace

cudaError_t Prepare(const AttentionProblem& problem, const int64_t* selection,
                    const GradientBuffers& gradients, cudaStream_t stream) {
  // A call with only some of a head's queries has few groups, but must still zero every key's sums.
  const int zeroing_blocks = gradients.sums == nullptr ? 0 : CeilDiv(problem.keys, 4 * kRun);
  return Launch(PrepareKernel,
                dim3(std::max(problem.groups + AveragingBlocks(problem), zeroing_blocks),
                     problem.heads, problem.batch),
                kThreads, CeilDiv(problem.visible_tail_rows, 4) * 4, stream, problem, selection,
                gradients);
}

}  // namespace dsv::kernels::cuda
