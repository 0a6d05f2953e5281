#include "planner/sizing/mesh_choice.h"

#include <algorithm>
#include <utility>

#include "attention/layout/search/search.h"
#include "models/model_use.h"
#include "planner/sizing/projection.h"

namespace dsv::planner {
namespace {

// A mesh replaces the best mesh so far only if its step time (or its memory, if neither mesh fits)
// is below this share of the best mesh's.
constexpr double kClearlyFaster = 0.98;
// Searching for the best assignment of attention's work to ranks is slow for many ranks. If more
// ranks than this share a clip, we skip the search and give each rank an equal number of heads.
constexpr int kLargestSearchedGroup = 1024;

layout::BlockCost PredictBlock(const StepModel& model, const Device& device) {
  const JobSize& job = model.job();
  const int count = static_cast<int>(job.model.heads);
  const layout::BlockLoad heads =
      HeadsFromSparsities(job, std::vector(count, 1 - job.density()), device);
  if (job.group_ranks() <= kLargestSearchedGroup) return BestLayout(model.attention(), heads).cost;
  return model.attention().Predict(heads, layout::UlyssesLayout(count, job.group_ranks()));
}

MeshOption EvaluateMesh(const JobSize& job, const Cluster& cluster) {
  const StepModel model(job, cluster);
  const double bytes = EstimateMemory(model.job(), cluster.memory_bytes).total_bytes();
  return {.parallel = model.job().spec.parallel(),
          .shards_are_automatic = !job.spec.parallel().has_weight_shards(),
          .step_seconds =
              model.Project(std::vector(job.model.blocks, PredictBlock(model, cluster.device)))
                  .step_seconds,
          .memory_bytes = bytes,
          .fits = cluster.memory_bytes <= 0 || bytes <= UsableBytes(job, cluster.memory_bytes)};
}

bool IsClearlyBetter(const MeshOption& option, const MeshOption& than) {
  if (option.fits != than.fits) return option.fits;
  return option.fits ? option.step_seconds < kClearlyFaster * than.step_seconds
                     : option.memory_bytes < kClearlyFaster * than.memory_bytes;
}

}  // namespace

bool MeshIsAutomatic(const v1::JobSpec& spec) {
  const v1::ParallelSpec& parallel = spec.parallel();
  return parallel.ranks() > 1 && !parallel.has_data_parallel() && !parallel.has_tensor_parallel() &&
         parallel.layout() == v1::LAYOUT_POLICY_PLANNED;
}

Cluster DefaultCluster(const JobSize& job, int ranks_per_node, double memory_bytes) {
  // A CPU core does about 50 GFLOP/s, and an H100 about 500 TFLOP/s.
  const double factor = job.on_cpu() ? 1e4 : 1;
  const layout::Links links = DefaultLinks(job.spec.scheduling().device());
  return {ranks_per_node,
          {factor * links.intra_node_bytes_per_second, factor * links.inter_node_bytes_per_second,
           links.latency_seconds / factor},
          memory_bytes};
}

std::vector<MeshOption> CompareMeshes(const JobSize& job, const Cluster& cluster) {
  const MeshShape given = job.mesh();
  std::vector<MeshOption> options;
  JobSize tried = job;
  for (int groups = 1; groups <= std::min(given.ranks, job.spec.training().batch_size());
       ++groups) {
    if (given.ranks % groups != 0) continue;
    tried.spec.mutable_parallel()->set_data_parallel(groups);
    for (int tensor_parallel = 1; tensor_parallel <= cluster.gpus_per_node; tensor_parallel *= 2) {
      tried.spec.mutable_parallel()->set_tensor_parallel(tensor_parallel);
      if (tried.group_ranks() % tensor_parallel != 0 ||
          given.weight_shards % tensor_parallel != 0 ||
          cluster.gpus_per_node % tensor_parallel != 0 ||
          !CheckJobForModel(tried.spec, job.model).ok()) {
        continue;
      }
      options.push_back(EvaluateMesh(tried, cluster));
      // If one sharded copy of the weights spans several nodes, both FSDP and the all-reduce
      // between copies use the slow inter-node links. So also try sharding over all ranks.
      if (const int shards = options.back().parallel.weight_shards();
          options.back().shards_are_automatic && shards > cluster.gpus_per_node &&
          shards < given.ranks) {
        JobSize one_copy = tried;
        one_copy.spec.mutable_parallel()->set_weight_shards(given.ranks);
        options.push_back(EvaluateMesh(one_copy, cluster));
      }
    }
  }
  auto best = options.begin();
  for (auto option = best; option != options.end(); ++option) {
    if (IsClearlyBetter(*option, *best)) best = option;
  }
  std::iter_swap(options.begin(), best);
  std::ranges::stable_sort(options.begin() + 1, options.end(), {}, [](const MeshOption& option) {
    return std::pair(!option.fits, option.step_seconds);
  });
  return options;
}

void AdoptMesh(const MeshOption& option, v1::JobSpec& spec) {
  spec.mutable_parallel()->set_data_parallel(option.parallel.data_parallel());
  spec.mutable_parallel()->set_tensor_parallel(option.parallel.tensor_parallel());
  if (option.shards_are_automatic) return;
  spec.mutable_parallel()->set_weight_shards(option.parallel.weight_shards());
}

}  // namespace dsv::planner
