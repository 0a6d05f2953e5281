#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <numeric>
#include <vector>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/bindings/segment_tables.h"
#include "kernels/cuda/attention.h"
#include "kernels/runs.h"
#include "kernels/tensors.h"

namespace dsv::kernels::bindings {
namespace {

std::atomic<bool> hopper_allowed = true;
std::atomic<bool> half_sums_allowed = true;

// Returns whether fp16 sums keep the bound that docs/kernels.md states. Every group that sees a key
// may add to its sum, and the rounding errors of those additions can all have one sign. Each group
// also lowers its head's scale, which costs small sums their last bits.
bool SuitsHalfSums(const SparsePattern& pattern) {
  constexpr int64_t kMostAdditions = 320;
  constexpr int64_t kMostGroups = 1024;
  const int64_t groups = pattern.selection.size(2);
  if (groups <= kMostAdditions) return true;
  if (groups > kMostGroups || pattern.segments.empty() || pattern.global_keys() > 0) return false;
  // For each key, this is the number of groups that see it, minus that number for the previous key.
  std::map<int64_t, int64_t> changes;
  for (const QuerySegment& segment : pattern.segments.queries) {
    for (const Span& keys : segment.visible) {
      changes[keys.begin] += CeilDiv(segment.places.size(), pattern.group_size);
      changes[keys.end] -= CeilDiv(segment.places.size(), pattern.group_size);
    }
  }
  int64_t seeing = 0;
  return std::ranges::all_of(
      changes, [&](const auto& change) { return (seeing += change.second) <= kMostAdditions; });
}

int64_t WholeUnits(int64_t entries) { return CeilDiv(entries, cuda::kListUnit) * cuda::kListUnit; }

// Builds the kernels' arguments, and keeps alive the memory that those arguments point to.
class HeldProblem {
 public:
  HeldProblem(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
              const SparsePattern& pattern, const AttentionOutput& forward)
      : guard_(query.device()), options_(query.options()), tables_(query.device()) {
    problem_.batch = query.size(0);
    problem_.heads = query.size(1);
    problem_.queries = pattern.Places(query);
    problem_.query_rows = query.size(2);
    problem_.keys = key.size(2);
    problem_.grid_keys = problem_.keys - pattern.global_keys();
    problem_.global_mask = ReadDense<bool>(pattern.global_mask);
    problem_.query_order = ReadDense<int>(pattern.query_order);
    problem_.key_order = ReadDense<int>(pattern.key_order);
    problem_.key_places = ReadDense<int>(pattern.key_places);
    problem_.dim = query.size(3);
    problem_.group_size = pattern.group_size;
    problem_.groups = pattern.selection.size(2);
    problem_.words = pattern.selection.size(3);
    const Segments segments = pattern.segments.OrWhole(problem_.queries, problem_.grid_keys);
    const std::vector<cuda::QuerySegment> rows = QueryRows(segments, pattern.group_size);
    problem_.segments = tables_.Of(rows);
    problem_.runs = tables_.Cut<kKeyRun>(SpansOf(segments.key_lengths));
    problem_.key_heads = key.size(1);
    for (int head = 0; head < problem_.heads; ++head)
      problem_.key_head[head] = pattern.KeyHead(head);
    problem_.scale = pattern.ScaleFor(query);
    problem_.query = Read(query);
    problem_.key = Read(key);
    problem_.value = Read(value);
    if (pattern.tail) {
      problem_.tail_rows = problem_.runs.count;
      problem_.visible_tail_rows = std::ranges::max(rows, {}, &cuda::QuerySegment::runs).runs;
      problem_.computes_tail = !pattern.tail_key.defined();
      const auto tail = [&](const at::Tensor& given) {
        return Read(given.defined() ? given
                                    : at::empty({problem_.batch, problem_.heads, problem_.tail_rows,
                                                 problem_.dim},
                                                options_));
      };
      problem_.tail_key = tail(pattern.tail_key);
      problem_.tail_value = tail(pattern.tail_value);
    }
    problem_.output = Read(forward.output);
    problem_.log_sum_exp = held_.emplace_back(forward.log_sum_exp.contiguous()).data_ptr<float>();
    if (pattern.tail_gains.defined()) {
      problem_.tail_gains =
          reinterpret_cast<const cuda::TailGains*>(ReadDense<float>(pattern.tail_gains));
      problem_.tail_log_sum_exp = problem_.log_sum_exp + forward.log_sum_exp.numel() / 2;
      problem_.slopes = Read(
          at::empty({problem_.batch, problem_.heads, std::ssize(rows) * problem_.dim, problem_.dim},
                    options_));
    }
    problem_.multiprocessors = Multiprocessors(query);
    problem_.shared_counter = Scratch<int>(1);
    AllocateLists(pattern.key_counts);
    selection_ = ReadDense<int64_t>(pattern.selection);
  }

  void Prepare(const cuda::GradientBuffers& gradients = {}) const {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cuda::Prepare(problem_, selection_, gradients, stream));
    if (problem_.tail_gains != nullptr) C10_CUDA_CHECK(cuda::FindSlopes(problem_, stream));
  }

  const cuda::AttentionProblem& problem() const { return problem_; }

  cuda::Rows Read(const at::Tensor& tensor) { return RowsOf(held_.emplace_back(Aligned(tensor))); }

  template <typename T>
  const T* ReadDense(const at::Tensor& tensor) {
    return DataOf<T>(held_.emplace_back(Contiguous(tensor)));
  }

  template <typename T>
  T* Scratch(int64_t count) {
    c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
    return static_cast<T*>(scratch_.emplace_back(allocator->allocate(count * sizeof(T))).get());
  }

  template <typename T>
  T* Zeros(int64_t count) {
    T* data = Scratch<T>(count);
    C10_CUDA_CHECK(cudaMemsetAsync(data, 0, count * sizeof(T), c10::cuda::getCurrentCUDAStream()));
    return data;
  }

 private:
  void AllocateLists(const std::vector<int64_t>& key_counts) {
    cuda::KeyLists& lists = problem_.lists;
    const int64_t lists_per_head = int64_t{problem_.batch} * problem_.groups;
    int64_t entries = 0;
    for (int head = 0; head < problem_.heads; ++head) {
      lists.capacity[head] = key_counts[head];
      lists.stride[head] = WholeUnits(problem_.visible_tail_rows + key_counts[head] +
                                      problem_.keys - problem_.grid_keys);
      lists.first_entry[head] = entries;
      entries += lists_per_head * lists.stride[head];
    }
    // A list's padding follows its tail and has biases too, which can take one more kListUnit.
    lists.bias_stride = WholeUnits(problem_.visible_tail_rows) + cuda::kListUnit;
    lists.entries = Scratch<int>(entries);
    lists.bias = Scratch<float>(lists_per_head * problem_.heads * lists.bias_stride);
    lists.extents = Scratch<cuda::ListExtent>(lists_per_head * problem_.heads);

    uint8_t* order = problem_.heads_longest_first;
    std::iota(order, order + problem_.heads, 0);
    std::stable_sort(order, order + problem_.heads,
                     [&](int a, int b) { return key_counts[a] > key_counts[b]; });
  }

  c10::cuda::CUDAGuard guard_;
  at::TensorOptions options_;
  TableUploads tables_;
  std::vector<at::Tensor> held_;
  std::vector<c10::DataPtr> scratch_;
  cuda::AttentionProblem problem_{};
  const int64_t* selection_ = nullptr;
};

cudaError_t HopperBackward(HeldProblem& held, cuda::GradientBuffers buffers, cudaStream_t stream) {
  const cuda::AttentionProblem& problem = held.problem();
  cuda::hopper::BackwardSchedule schedule = cuda::hopper::ScheduleBackward(problem);
  const int64_t floats = int64_t{schedule.cut_lists} *
                         cuda::hopper::CutFloats(cuda::hopper::SliceQueries(problem), problem.dim);
  schedule.cut_sums = held.Zeros<float>(floats);
  return cuda::hopper::Backward(problem, buffers, schedule, stream);
}

cudaError_t PortableBackward(HeldProblem& held, cuda::GradientBuffers buffers,
                             cudaStream_t stream) {
  const cuda::AttentionProblem& problem = held.problem();
  if (problem.tail_gains != nullptr) {
    buffers.tail_shifts =
        held.Zeros<float>(int64_t{problem.batch} * problem.heads * problem.query_rows);
    C10_CUDA_CHECK(cuda::portable::StartSlopeGradient(problem, buffers, stream));
  }
  const int64_t places =
      int64_t{problem.batch} * problem.heads * problem.groups * problem.group_size;
  return cuda::portable::Backward(problem, buffers,
                                  {.logit_offset = held.Scratch<float>(places),
                                   .delta = held.Scratch<float>(places),
                                   .tail_delta = held.Scratch<float>(places),
                                   .sums = held.Scratch<float>(places * problem.dim)},
                                  stream);
}

struct BackEnd {
  std::string_view name;
  std::optional<int> only_major;  // The major compute capability that it needs, if any.
  std::vector<int64_t> dims;
  std::vector<int64_t> group_sizes;
  bool half_sums;  // Whether its backward pass can sum in fp16.
  decltype(&cuda::portable::Forward) forward;
  decltype(&PortableBackward) backward;
};

// Returns the fastest set of kernels that supports this GPU and these sizes, or null if none does.
const BackEnd* BackEndFor(const at::Tensor& query, int64_t group_size) {
  static const std::array<BackEnd, 2> kBackEnds = {{
      {"hopper", 9, {64, 128, 256}, {128, 256}, true, cuda::hopper::Forward, HopperBackward},
      {"tensor-core",
       {},
       {32, 64, 96, 128, 256},
       {32, 64, 128, 256},
       false,
       cuda::portable::Forward,
       PortableBackward},
  }};
  if (!HasKernels(query) || query.size(1) > cuda::kMaxHeads) return nullptr;
  const int major = Attribute(query, cudaDevAttrComputeCapabilityMajor);
  for (const BackEnd& row : kBackEnds) {
    const bool fits_card = !row.only_major || (hopper_allowed && *row.only_major == major);
    if (fits_card && std::ranges::count(row.dims, query.size(3)) > 0 &&
        std::ranges::count(row.group_sizes, group_size) > 0) {
      return &row;
    }
  }
  return nullptr;
}

}  // namespace

std::string_view AttentionBackEnd(const at::Tensor& query, int64_t group_size) {
  const BackEnd* back_end = BackEndFor(query, group_size);
  return back_end == nullptr ? "" : back_end->name;
}

AttentionOutput SparseAttention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const SparsePattern& pattern) {
  AttentionOutput result = EmptyOutput(query, pattern);
  if (query.numel() == 0) return result;
  const HeldProblem held(query, key, value, pattern, result);
  held.Prepare();
  C10_CUDA_CHECK(BackEndFor(query, pattern.group_size)
                     ->forward(held.problem(), c10::cuda::getCurrentCUDAStream()));
  return result;
}

AttentionGradients SparseAttentionBackward(const at::Tensor& output_gradient,
                                           const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const SparsePattern& pattern,
                                           const AttentionOutput& forward) {
  AttentionGradients result = EmptyGradients(query, key, value, pattern);
  if (query.numel() == 0) {
    for (const at::Tensor& gradient :
         {result.key, result.value, result.tail_key, result.tail_value}) {
      if (gradient.defined()) gradient.zero_();
    }
    return result;
  }

  HeldProblem held(query, key, value, pattern, forward);
  const cuda::AttentionProblem& problem = held.problem();
  const BackEnd& back_end = *BackEndFor(query, pattern.group_size);
  cuda::GradientBuffers buffers{.output = held.Read(output_gradient),
                                .query = RowsOf(result.query),
                                .key = RowsOf(result.key),
                                .value = RowsOf(result.value),
                                .tail_key = RowsOf(result.tail_key),
                                .tail_value = RowsOf(result.tail_value)};
  const int64_t heads = int64_t{problem.batch} * problem.heads;
  if (back_end.half_sums && half_sums_allowed && SuitsHalfSums(pattern)) {
    buffers.bounds = held.Zeros<cuda::GradientBounds>(heads);
  }
  buffers.sums = held.Scratch<char>(heads * (problem.keys + problem.tail_rows) * 2 * problem.dim *
                                    buffers.SumBytes());

  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  held.Prepare(buffers);
  const bool has_slopes = problem.tail_gains != nullptr;
  if (has_slopes)
    buffers.slopes = held.Zeros<float>(heads * problem.segments.count * problem.dim * problem.dim);
  C10_CUDA_CHECK(back_end.backward(held, buffers, stream));
  if (has_slopes) C10_CUDA_CHECK(cuda::FinishSlopeGradient(problem, buffers, stream));
  C10_CUDA_CHECK(cuda::FinishGradients(held.problem(), buffers, stream));
  return result;
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  // Lets tests and benchmarks reach the portable kernels on a Hopper GPU.
  library.def("_allow_hopper_kernels(bool allowed) -> ()",
              [](bool allowed) { hopper_allowed = allowed; });
  // Lets tests compare the fp16 sums with fp32 ones.
  library.def("_allow_half_sums(bool allowed) -> ()",
              [](bool allowed) { half_sums_allowed = allowed; });
}

}  // namespace dsv::kernels::bindings
