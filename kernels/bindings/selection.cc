#include <algorithm>
#include <bit>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/bindings/segment_tables.h"
#include "kernels/cuda/select_keys.h"
#include "kernels/runs.h"

namespace dsv::kernels::bindings {

bool CanAverage(const at::Tensor& queries) {
  constexpr int64_t kMaxGridRows = 65535;
  return HasKernels(queries) && queries.numel() > 0 && queries.size(0) <= kMaxGridRows &&
         queries.size(3) % 8 == 0;
}

template <int kRun>
at::Tensor RunMeans(const at::Tensor& given_rows, const at::Tensor& order, const Segments& segments,
                    at::Tensor means) {
  const c10::cuda::CUDAGuard guard(given_rows.device());
  const at::Tensor rows = Aligned(given_rows);
  std::vector<Span> places;
  for (const QuerySegment& segment : segments.OrWhole(rows.size(2), 0).queries)
    places.push_back(segment.places);
  TableUploads tables(rows.device());
  cuda::MeansProblem<kRun> problem{.rows = RowsOf(rows), .runs = tables.Cut<kRun>(places)};
  if (!means.defined()) {
    means =
        at::empty({rows.size(0), rows.size(1), problem.runs.count, rows.size(3)}, rows.options());
  }
  TORCH_CHECK(Aligned(means).is_same(means), "key_means: the rows of means are not aligned");
  problem.means = RowsOf(means);
  problem.batch = rows.size(0);
  problem.heads = rows.size(1);
  problem.count = rows.size(2);
  problem.dim = rows.size(3);
  const at::Tensor dense_order = Contiguous(order);
  problem.order = DataOf<int>(dense_order);
  C10_CUDA_CHECK(cuda::RunMeans(problem, c10::cuda::getCurrentCUDAStream()));
  return means;
}

template at::Tensor RunMeans<kQueryRun>(const at::Tensor&, const at::Tensor&, const Segments&,
                                        at::Tensor);
template at::Tensor RunMeans<kKeyRun>(const at::Tensor&, const at::Tensor&, const Segments&,
                                      at::Tensor);

bool CanSelect(const at::Tensor& keys, int64_t group_size) {
  return HasKernels(keys) && keys.size(1) <= cuda::kMaxHeads && keys.size(3) <= 128 &&
         group_size >= 32 && group_size <= 256 && kCell % group_size == 0;
}

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints, const Segments& segments) {
  const c10::cuda::CUDAGuard guard(keys.device());
  Segments all = segments;
  if (segments.empty()) {
    // Query positions count from the start of the first query's cell (kCell tokens). The end is
    // rounded up, so that a short last group also selects a full group of its own tokens.
    const int64_t first = first_query % kCell;
    const int64_t end = first + CeilDiv(query_means.size(2) * kQueryRun, group_size) * group_size;
    all = {{keys.size(2)}, {{{first, end}, first_query, {{0, keys.size(2)}}}}};
  }
  const int64_t groups = CountPieces(all.QueryLengths(), group_size);
  at::Tensor selection =
      at::empty({keys.size(0), keys.size(1), groups, CeilDiv(keys.size(2), kKeyRun)},
                keys.options().dtype(at::kLong));
  if (selection.numel() == 0) return selection;

  const int64_t rank = std::bit_ceil<uint64_t>(std::max<int64_t>(keys.size(3), 16));
  const auto readable = [&](const at::Tensor& rows) {
    return Aligned(rows.size(3) == rank ? rows
                                        : at::constant_pad_nd(rows, {0, rank - rows.size(3)}));
  };
  const at::Tensor means = readable(query_means);
  const at::Tensor key_rows = readable(keys);

  cuda::SelectionProblem problem{};
  problem.batch = keys.size(0);
  problem.heads = keys.size(1);
  problem.means = means.size(2);
  problem.keys = keys.size(2);
  problem.rank = rank;
  problem.group_size = group_size;
  problem.groups = groups;
  problem.runs = selection.size(3);
  problem.scale = scale;
  problem.query_means = RowsOf(means);
  problem.key_rows = RowsOf(key_rows);
  const SelectionHints dense = {Contiguous(hints.query_places), Contiguous(hints.key_weights)};
  problem.query_places = DataOf<int>(dense.query_places);
  problem.placed = dense.query_places.defined() ? dense.query_places.size(2) : 0;
  problem.key_weights = DataOf<float>(dense.key_weights);
  std::ranges::copy(key_counts.slice(0, problem.heads), problem.key_counts);
  problem.selection = selection.data_ptr<int64_t>();
  problem.cleared = !segments.empty();
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (problem.cleared)
    C10_CUDA_CHECK(cudaMemsetAsync(problem.selection, 0, selection.nbytes(), stream));
  std::vector<cuda::QuerySegment> rows = QueryRows(all, group_size);
  cuda::ChooseGrid(problem, rows, Multiprocessors(keys),
                   Attribute(keys, cudaDevAttrMaxSharedMemoryPerBlockOptin));
  TableUploads tables(keys.device());
  problem.segments = tables.Of(rows);
  if (rows.size() > 1) {
    problem.segment_counts = tables.Of(std::vector<int>(key_counts.begin(), key_counts.end())).rows;
  }
  const at::Tensor levels = at::empty({problem.blocks, problem.teams, cuda::LevelPairs(problem)},
                                      keys.options().dtype(at::kInt));
  problem.levels = static_cast<uint32_t*>(levels.data_ptr());
  C10_CUDA_CHECK(cuda::SelectKeys(problem, stream));
  return selection;
}

}  // namespace dsv::kernels::bindings
