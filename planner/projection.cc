#include "planner/projection.h"

#include <algorithm>
#include <cmath>

#include "attention/layout/search.h"
#include "planner/h100.h"
#include "planner/layout_protos.h"

namespace dsv::planner {
namespace {

// Neighbouring groups choose similar keys: n groups select as many as n^0.6 independent ones would.
constexpr double kUnionExponent = 0.6;

// Sharded weights are gathered in bf16 for each pass, and gradients are reduced in fp32. A ring
// leaves a node over all of its GPUs' links at once.
double WeightExchangeSeconds(const JobSize& job, const Cluster& cluster) {
  const int ranks = job.spec.parallel().ranks();
  const double bytes_per_parameter = job.spec.lora().rank() > 0 ? 2 + 2 : 2 + 2 + 4;
  double speed = cluster.links.intra_node_bytes_per_second;
  if (ranks > cluster.gpus_per_node) {
    speed = std::min(speed, cluster.gpus_per_node * cluster.links.inter_node_bytes_per_second);
  }
  const auto parameters = FamilyOf(job.model).Profile(job.model).block_parameters;
  return bytes_per_parameter * parameters * (ranks - 1) / ranks / speed;
}

StepProjection ProjectStep(const JobSize& job, const Cluster& cluster,
                           const std::vector<layout::BlockCost>& blocks) {
  const double local_tokens = static_cast<double>(job.tokens) * job.clips() / job.group_ranks();
  const double rest = H100RestOfBlockSeconds(job.model, local_tokens);
  const double weights = WeightExchangeSeconds(job, cluster);
  StepProjection step = {.attention = StepCost(blocks, job.passes())};
  for (const layout::BlockCost& block : blocks) {
    // Weights are prefetched behind compute, but share the links with attention.
    const double seconds =
        block.communication_seconds + std::max(block.compute_seconds + rest, weights);
    step.communication_seconds += job.passes() * block.communication_seconds;
    step.step_seconds += job.passes() * seconds;
  }
  return step;
}

std::vector<double> RankMemory(const JobSize& job, const Cluster& cluster,
                               const std::vector<layout::BlockCost>& blocks) {
  const MemoryEstimate estimate = EstimateMemory(job, cluster.memory_bytes);
  std::vector<double> bytes(job.group_ranks());
  for (const layout::BlockCost& block : blocks) {
    for (size_t rank = 0; rank < bytes.size(); ++rank) {
      bytes[rank] = std::max(bytes[rank], block.rank_memory_bytes[rank]);
    }
  }
  for (double& each : bytes) each = estimate.TotalBytes(each);
  return bytes;
}

}  // namespace

layout::BlockLoad HeadsFromSparsities(const JobSize& job, const std::vector<double>& sparsities) {
  const v1::SparsitySpec& spec = job.spec.sparsity();
  const double groups = std::ceil(static_cast<double>(job.tokens) / job.group_size());
  const double least = 1 / groups + (spec.tail() ? layout::kTailShare : 0);
  const double dense_above = spec.has_dense_above()
                                 ? spec.dense_above()
                                 : H100Costs(job.model.head_dim).BreakEvenDensity(job.tokens);
  layout::BlockLoad block;
  for (const double sparsity : sparsities) {
    const double density = std::max(1 - sparsity, least);
    const bool dense = density > dense_above || job.spec.attention() == v1::ATTENTION_DENSE;
    block.push_back({.density = dense ? 1 : density, .dense = dense});
    for (int64_t parts = 2; !dense && parts <= groups; parts *= 2) {
      block.back().key_unions.push_back(
          1 - std::pow(1 - density, std::pow(groups / parts, kUnionExponent)));
    }
  }
  return block;
}

Projection Project(const JobSize& job, const std::vector<layout::BlockLoad>& blocks,
                   const Cluster& cluster) {
  layout::Topology topology = {
      .links = cluster.links,
      .attention_memory_bytes = AttentionAllowance(job, cluster.memory_bytes)};
  for (int rank = 0; rank < job.group_ranks(); ++rank) {
    topology.ranks.push_back({.node = rank / cluster.gpus_per_node});
  }
  const layout::CostModel model(MakeWorkload(job, H100Costs(job.model.head_dim)), topology);
  const int heads = static_cast<int>(job.model.heads);
  const layout::BlockLayout even = layout::UlyssesLayout(heads, model.ranks());

  Projection projection;
  std::vector<layout::BlockCost> ulysses;
  std::vector<layout::BlockCost> hybrid;
  std::vector<layout::BlockCost> planned;
  for (const layout::BlockLoad& block : blocks) {
    ulysses.push_back(model.Price(block, even));
    hybrid.push_back(BestWholeHeadHybrid(model, block).cost);
    projection.blocks.push_back(BestLayout(model, block));
    planned.push_back(projection.blocks.back().cost);
  }
  const std::vector<layout::BlockCost> dense(blocks.size(),
                                             BestLayout(model, layout::DenseBlock(heads)).cost);
  projection.dense = ProjectStep(job, cluster, dense);
  projection.ulysses = ProjectStep(job, cluster, ulysses);
  projection.whole_head_hybrid = ProjectStep(job, cluster, hybrid);
  projection.planned = ProjectStep(job, cluster, planned);
  projection.rank_memory_bytes = RankMemory(job, cluster, planned);
  return projection;
}

}  // namespace dsv::planner
