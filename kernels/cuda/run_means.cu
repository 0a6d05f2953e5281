// The query means that selection scores. A warp takes one run of one head.

#include "kernels/cuda/average.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select_keys.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(32 * kWarps) QueryMeansKernel(const QueryMeansProblem problem) {
  // Heads vary fastest, as they do in a model's activations.
  const int task = blockIdx.x * kWarps + threadIdx.x / 32;
  const int run = task / problem.heads;
  if (run * kQueryRun >= problem.count) return;
  const int batch = blockIdx.y, head = task % problem.heads;
  const RowOrder order(problem.order, int64_t{batch} * problem.heads + head, problem.count);
  Average<kQueryRun>(problem.queries, order, problem.means, problem.count, problem.dim, batch, head,
                     run);
}

}  // namespace

cudaError_t QueryMeans(const QueryMeansProblem& problem, cudaStream_t stream) {
  const int blocks = CeilDiv(problem.heads * CeilDiv(problem.count, kQueryRun), kWarps);
  return Launch(QueryMeansKernel, dim3(blocks, problem.batch), 32 * kWarps, 0, stream, problem);
}

}  // namespace dsv::kernels::cuda
