#include <c10/cuda/CUDACachingAllocator.h>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/bindings/segment_tables.h"
#include "kernels/cuda/group_by_content.h"

namespace dsv::kernels::bindings {

bool CanGroup(const at::Tensor& features) { return HasKernels(features); }

ContentGroups GroupByContent(const at::Tensor& query_features, const at::Tensor& key_features,
                             at::IntArrayRef query_lengths, at::IntArrayRef key_lengths) {
  const c10::cuda::CUDAGuard guard(key_features.device());
  std::vector<at::Tensor> held;
  std::vector<c10::DataPtr> scratch;
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
  TableUploads tables(key_features.device());
  const auto side = [&](const at::Tensor& features, at::IntArrayRef lengths, int leaf,
                        at::Tensor& order, at::Tensor& places) {
    const at::IntArrayRef shape = features.sizes().slice(0, 3);
    order = at::empty(shape, features.options().dtype(at::kInt));
    places = at::empty(shape, order.options());
    return cuda::GroupingProblem::Side{
        .features = RowsOf(held.emplace_back(Aligned(features))),
        .rows = static_cast<int>(shape[2]),
        .cells = tables.Cut<kCell>(SpansOf(LengthsOrWhole(lengths, shape[2]))),
        .leaf = leaf,
        .order = order.data_ptr<int>(),
        .places = places.data_ptr<int>(),
        .rounded = scratch.emplace_back(allocator->allocate(features.numel())).get()};
  };
  ContentGroups groups;
  cuda::GroupingProblem problem = {
      .batch = static_cast<int>(key_features.size(0)),
      .heads = static_cast<int>(key_features.size(1)),
      .queries =
          side(query_features, query_lengths, kQueryRun, groups.query_order, groups.query_places),
      .keys = side(key_features, key_lengths, kKeyRun, groups.key_order, groups.key_places)};
  groups.key_distances =
      at::empty(groups.key_order.sizes(), key_features.options().dtype(at::kFloat));
  problem.keys.distances = groups.key_distances.data_ptr<float>();
  const int64_t cells = int64_t{problem.batch} * problem.heads *
                        (problem.queries.cells.count + problem.keys.cells.count);
  while (problem.blocks_per_cell < 4 &&
         2 * cells * problem.blocks_per_cell <= Multiprocessors(key_features))
    problem.blocks_per_cell *= 2;
  C10_CUDA_CHECK(cuda::GroupByContent(problem, c10::cuda::getCurrentCUDAStream()));
  return groups;
}

}  // namespace dsv::kernels::bindings
