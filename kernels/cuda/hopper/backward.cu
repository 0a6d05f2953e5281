// The backward pass, in one kernel of five products.
//
// A block takes a whole group, whose queries and output gradients stay in shared memory, so that
// each gathered row is added to the global sums once a group: those atomic adds are the narrowest
// place. The queries' gradient stays in registers, which leaves none for a producer warpgroup.
//
// For each tile of 64 keys:
//   1. Each warpgroup takes half of the queries, 64 at a time. It finds the probabilities and the
//      logits' gradient, writes both to shared memory, and adds to the queries' gradient.
//   2. Warpgroup 0 multiplies out the values' gradient and gathers the next tile; warpgroup 1 then
//      does the keys'. Going one after the other, each adds to the sums while the other computes.
//
// Registers of a thread: the queries' gradient 128, then logits 32, their gradient 32 and 16 packed
// in step 1, or a result of 64 in step 2.

#include "kernels/cuda/hopper/tiles.cuh"
#include "kernels/cuda/launch.cuh"

namespace dsv::kernels::cuda::hopper {
namespace {

constexpr int kTileKeys = 64;
constexpr int kBlockThreads = 2 * kWarpgroup;

// Named barriers. One warpgroup arrives, and the other waits.
enum Signal : uint32_t {
  kFirstStepDone,  // By warpgroup 1.
  kValuesStarted,  // By warpgroup 0.
  kPanelRead,      // Plus the warpgroup that has read its panel.
};

DSV_DEVICE void Arrive(uint32_t signal) {
  cutlass::arch::NamedBarrier::arrive(kBlockThreads, signal);
}
DSV_DEVICE void Await(uint32_t signal) { cutlass::arch::NamedBarrier::sync(kBlockThreads, signal); }

template <int kGroup>
struct Shared {
  Tile<kGroup> upstream;
  Tile<kGroup> queries;
  Panel<kGroup> probabilities;
  Panel<kGroup> logit_gradient;
  Tile<kTileKeys> keys;
  Tile<kTileKeys> values;
  float bias[kTileKeys];
  QueryStatistics statistics[kGroup / 2];  // For each quad's pair of rows.
  Barrier tile_full;
  int first_entry;

  // The factors of a warpgroup's product in step 2.
  DSV_DEVICE Panel<kGroup>& WeightsFor(int warpgroup) {
    return warpgroup == 0 ? probabilities : logit_gradient;
  }
  DSV_DEVICE Tile<kGroup>& RowsFor(int warpgroup) { return warpgroup == 0 ? upstream : queries; }
};

template <int kGroup>
class GroupBackward {
 public:
  DSV_DEVICE GroupBackward(const AttentionProblem& problem, const GradientBuffers& gradients)
      : problem_(problem), gradients_(gradients) {}

  DSV_DEVICE void Run() {
    const ListExtent extent = problem_.lists.extents[GroupIndex(problem_, batch_, head_, group_)];
    const int length = Uniform(extent.length);
    biased_ = Uniform(extent.biased);
    LoadGroup(length);

    int entry = Uniform(shared_.first_entry);
    if (warpgroup_ == 0 && length > 0) {
      int entries[kTileKeys / 16];
      LoadEntries(List() + entry, entries);
      Gather(entry, entries);
    }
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

#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Queries(chunk).Store(gradients_.query, query_sums_[chunk], {problem_.scale, problem_.scale});
    }
  }

 private:
  static constexpr int kChunks = kGroup / 2 / kProductRows;

  DSV_DEVICE int FirstRow(int chunk) const { return (warpgroup_ * kChunks + chunk) * kProductRows; }
  DSV_DEVICE const int* List() const { return ListOf(problem_, batch_, head_, group_); }
  DSV_DEVICE QueryPair Queries(int chunk) const {
    return {batch_, head_, group_ * kGroup + FirstRow(chunk) + ProductRow(), problem_.queries};
  }
  DSV_DEVICE QueryStatistics& Statistics(int chunk) const {
    return shared_.statistics[FirstRow(chunk) / 2 + threadIdx.x % kWarpgroup / 4];
  }

  // How far through its list some running block is. A block starts there and wraps around, so that
  // all sweep the ascending keys together and the sums that they add to stay in L2.
  DSV_DEVICE volatile float* Progress() const {
    return reinterpret_cast<float*>(problem_.shared_counter);
  }

  DSV_DEVICE void LoadGroup(int length) {
    Tile<kGroup>& tile = shared_.RowsFor(warpgroup_);
    tile.Load(warpgroup_ == 0 ? gradients_.output : problem_.query, batch_, head_, group_ * kGroup,
              problem_.queries);
    // The statistics read the output a few rows at a time; this has all of it on its way.
    if (const int row = group_ * kGroup + threadIdx.x;
        threadIdx.x < kGroup && row < problem_.queries) {
      PrefetchRow(RowOf(problem_.output, batch_, head_, row));
    }
    if (threadIdx.x == 0) {
      shared_.tile_full.init(kWarpgroup);
      const int tiles = length / kTileKeys;
      shared_.first_entry = min(static_cast<int>(*Progress() * tiles), tiles - 1) * kTileKeys;
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto statistics = QueryStatistics::Of<kDim>(problem_, gradients_, Queries(chunk));
      if (QuadLane() == 0) Statistics(chunk) = statistics;
    }
    WaitForCopies();
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  DSV_DEVICE void Gather(int entry, const int (&entries)[kTileKeys / 16]) {
    const bool biased = entry < biased_;
    shared_.keys.Gather({problem_.key, problem_.tail_key, problem_.keys, batch_, head_}, entries,
                        biased);
    shared_.values.Gather({problem_.value, problem_.tail_value, problem_.keys, batch_, head_},
                          entries, biased);
    if (const int at = 4 * threadIdx.x; biased && at < kTileKeys) {
      Copy16(SharedAddress(shared_.bias + at),
             BiasOf(problem_, batch_, head_, group_) + entry + at);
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
      // Frees the last chunk's packed gradient before its registers are needed again.
      if (chunk > 0) WaitForProducts<1>();
      StartDotProducts(gradient, shared_.upstream.From(row), shared_.values.From(0));
      const QueryStatistics statistics = Statistics(chunk);

      WaitForProducts<1>(logits);
      if (entry < biased_) AddBias(logits, shared_.bias);
      statistics.ToProbabilities(logits, problem_.scale * kLog2E);
      Pack(logits, packed);
      if (chunk == 0) Await(kPanelRead + 1 - warpgroup_);
      shared_.probabilities.Store(row, packed);

      WaitForProducts<0>(gradient);
      statistics.ToLogitGradient(gradient, logits);
      Pack(gradient, packed);
      shared_.logit_gradient.Store(row, packed);
      StartWeightedSum(query_sums_[chunk], packed, keys);
    }
    cutlass::arch::fence_view_async_shared();
  }

  DSV_DEVICE void SecondStep(int entry, int next, bool has_next) {
    int entries[kTileKeys / 16];
    LoadEntries(List() + next, entries);
    const auto* pairs = reinterpret_cast<const int2*>(List() + entry) + ProductRow() / 2;
    const int2 targets[2] = {pairs[0], pairs[4]};

    const auto weights = shared_.WeightsFor(warpgroup_).From(0);
    const auto rows = shared_.RowsFor(warpgroup_).From(0);
    float result[kDim / 2];
    WaitForProducts<0>();
    if (warpgroup_ == 0) {
      Await(kFirstStepDone);
    } else {
      Arrive(kFirstStepDone);
      Await(kValuesStarted);
    }
    StartTransposedSum<kGroup>(result, weights, rows);
    if (warpgroup_ == 0) {
      Arrive(kValuesStarted);
      if (has_next) Gather(next, entries);
    }
    WaitForProducts<0>(result);
    Arrive(kPanelRead + warpgroup_);
    AddToSums(result, targets);
  }

  // Neighbouring quads trade halves of their rows, so that each add covers a whole 128-byte line.
  DSV_DEVICE void AddToSums(const float (&result)[kDim / 2], const int2 (&targets)[2]) const {
    const bool odd = threadIdx.x & 4;
    float* sums = SumsOf(problem_, gradients_, batch_, head_) + (1 - warpgroup_) * kDim +
                  4 * (threadIdx.x % 8);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* even_row = sums + int64_t{targets[half].x} * 2 * kDim;
      float* odd_row = sums + int64_t{targets[half].y} * 2 * kDim;
#pragma unroll
      for (int line = 0; line < kDim / 32; ++line) {
        float even_values[4], odd_values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = 16 * line + 2 * half + i / 2 * 4 + i % 2;
          const float traded = __shfl_xor_sync(kAllLanes, odd ? result[at] : result[at + 8], 4);
          even_values[i] = odd ? traded : result[at];
          odd_values[i] = odd ? result[at + 8] : traded;
        }
        AddFour(even_row + 32 * line,
                {even_values[0], even_values[1], even_values[2], even_values[3]});
        AddFour(odd_row + 32 * line, {odd_values[0], odd_values[1], odd_values[2], odd_values[3]});
      }
    }
  }

  const AttentionProblem& problem_;
  const GradientBuffers& gradients_;
  Shared<kGroup>& shared_ = SharedMemory<Shared<kGroup>>();
  const int group_ = blockIdx.x;
  const int batch_ = blockIdx.y;
  const int head_ = problem_.heads_longest_first[blockIdx.z];
  const int warpgroup_ = Uniform(threadIdx.x / kWarpgroup);
  int biased_;
  float query_sums_[kChunks][kDim / 2] = {};
};

template <int kGroup>
__global__ void __launch_bounds__(kBlockThreads, 1)
    BackwardKernel(const __grid_constant__ AttentionProblem problem,
                   const __grid_constant__ GradientBuffers gradients) {
  GroupBackward<kGroup>(problem, gradients).Run();
}

template <int kGroup>
cudaError_t LaunchFor(const AttentionProblem& problem, const GradientBuffers& gradients,
                      cudaStream_t stream) {
  return Launch(BackwardKernel<kGroup>, dim3(problem.groups, problem.batch, problem.heads),
                kBlockThreads, sizeof(Shared<kGroup>), stream, problem, gradients);
}

}  // namespace

cudaError_t Backward(const AttentionProblem& problem, const GradientBuffers& gradients,
                     cudaStream_t stream) {
  return problem.group_size == 256 ? LaunchFor<256>(problem, gradients, stream)
                                   : LaunchFor<128>(problem, gradients, stream);
}

}  // namespace dsv::kernels::cuda::hopper
