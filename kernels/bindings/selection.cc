#include <algorithm>
#include <bit>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/cuda/select_keys.h"
#include "kernels/runs.h"

namespace dsv::kernels::bindings {

bool CanAverage(const at::Tensor& queries) {
  constexpr int64_t kMaxGridRows = 65535;
  return HasKernels(queries) && queries.numel() > 0 && queries.size(0) <= kMaxGridRows &&
         queries.size(3) % 8 == 0;
}

at::Tensor QueryMeans(const at::Tensor& queries, const at::Tensor& order) {
  const c10::cuda::CUDAGuard guard(queries.device());
  const at::Tensor rows = Aligned(queries);
  at::Tensor means = at::empty(
      {rows.size(0), rows.size(1), CeilDiv(rows.size(2), kQueryRun), rows.size(3)}, rows.options());
  cuda::QueryMeansProblem problem{.queries = RowsOf(rows), .means = RowsOf(means)};
  problem.batch = rows.size(0);
  problem.heads = rows.size(1);
  problem.count = rows.size(2);
  problem.dim = rows.size(3);
  const at::Tensor dense_order = Contiguous(order);
  problem.order = DataOf<int>(dense_order);
  C10_CUDA_CHECK(cuda::QueryMeans(problem, c10::cuda::getCurrentCUDAStream()));
  return means;
}

bool CanSelect(const at::Tensor& keys, int64_t group_size) {
  return HasKernels(keys) && keys.size(1) <= cuda::kMaxHeads && keys.size(3) <= 128 &&
         group_size >= 32 && group_size <= 256 && kCell % group_size == 0;
}

at::Tensor SelectKeys(const at::Tensor& query_means, const at::Tensor& keys,
                      at::IntArrayRef key_counts, int64_t group_size, int64_t first_query,
                      double scale, const SelectionHints& hints) {
  const c10::cuda::CUDAGuard guard(keys.device());
  const int64_t groups = CeilDiv(query_means.size(2), group_size / kQueryRun);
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
  problem.first_group = first_query / group_size;
  problem.runs = selection.size(3);
  problem.scale = scale;
  problem.query_means = RowsOf(means);
  problem.key_rows = RowsOf(key_rows);
  const SelectionHints dense = {Contiguous(hints.query_places), Contiguous(hints.key_weights)};
  problem.query_places = DataOf<int>(dense.query_places);
  problem.placed = dense.query_places.defined() ? dense.query_places.size(2) : 0;
  problem.key_weights = DataOf<float>(dense.key_weights);
  std::ranges::copy(key_counts, problem.key_counts);
  problem.selection = selection.data_ptr<int64_t>();
  cuda::ChooseGrid(problem, Multiprocessors(keys),
                   Attribute(keys, cudaDevAttrMaxSharedMemoryPerBlockOptin));
  const at::Tensor levels = at::empty({problem.blocks, problem.teams, cuda::LevelPairs(problem)},
                                      keys.options().dtype(at::kInt));
  problem.levels = static_cast<uint32_t*>(levels.data_ptr());
  C10_CUDA_CHECK(cuda::SelectKeys(problem, c10::cuda::getCurrentCUDAStream()));
  return selection;
}

}  // namespace dsv::kernels::bindings
