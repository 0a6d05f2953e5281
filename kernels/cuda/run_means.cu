// Computes the mean of each run of consecutive rows, with one warp for each run and head. Key
// selection uses the means of queries, and a key cache stores the means of keys and values.

#include "kernels/cuda/average.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select_keys.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kWarps = 8;

template <int kRun>
__global__ void __launch_bounds__(32 * kWarps)
    MeansKernel(const __grid_constant__ MeansProblem<kRun> problem) {
  // Heads vary fastest, as they do in a model's activations.
  const int task = blockIdx.x * kWarps + threadIdx.x / 32;
  const int run = task / problem.heads;
  if (run >= problem.runs.count) return;
  const int batch = blockIdx.y, head = task % problem.heads;
  const RowOrder order(problem.order, int64_t{batch} * problem.heads + head, problem.count);
  Average<kRun>(problem.rows, batch, head, order, problem.runs[run], problem.dim,
                RowOf(problem.means, batch, head, run));
}

}  // namespace

template <int kRun>
cudaError_t RunMeans(const MeansProblem<kRun>& problem, cudaStream_t stream) {
  const int blocks = CeilDiv(problem.heads * problem.runs.count, kWarps);
  return Launch(MeansKernel<kRun>, dim3(blocks, problem.batch), 32 * kWarps, 0, stream, problem);
}

template cudaError_t RunMeans(const MeansProblem<kQueryRun>&, cudaStream_t);
template cudaError_t RunMeans(const MeansProblem<kKeyRun>&, cudaStream_t);

}  // namespace dsv::kernels::cuda
