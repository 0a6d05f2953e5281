#include "planner/sizing/projection.h"

#include <algorithm>
#include <cmath>

#include "attention/layout/search/search.h"

namespace dsv::planner {
namespace {

// Neighbouring groups of queries select similar keys. We assume that n such groups together select
// as many distinct keys as n^0.6 groups would if each chose at random.
constexpr double kUnionExponent = 0.6;

std::vector<double> RankMemory(const JobSize& job, const Cluster& cluster,
                               const std::vector<layout::BlockCost>& blocks) {
  const MemoryEstimate estimate = EstimateMemory(job, cluster.memory_bytes);
  std::vector<double> bytes(job.group_ranks());
  double kept_row_bytes = 0;
  for (const layout::BlockCost& block : blocks) {
    kept_row_bytes += block.kept_row_bytes;
    for (size_t rank = 0; rank < bytes.size(); ++rank) {
      bytes[rank] = std::max(bytes[rank], block.rank_memory_bytes[rank]);
    }
  }
  for (double& each : bytes) each = estimate.TotalBytes(each) + kept_row_bytes;
  return bytes;
}

}  // namespace

layout::BlockLoad HeadsFromSparsities(const JobSize& job, const std::vector<double>& sparsities,
                                      const Device& device) {
  const v1::SparsitySpec& spec = job.spec.sparsity();
  const double groups = std::ceil(static_cast<double>(job.tokens) / job.group_size());
  const double least = 1 / groups + (spec.tail() ? layout::kTailShare : 0);
  const double dense_above =
      spec.has_dense_above()
          ? spec.dense_above()
          : device.AttentionCosts(job.model.head_dim).BreakEvenDensity(job.tokens);
  // With `sparsity.tail` on, a rank fetches the selected keys plus a fixed sample of keys that
  // helps approximate the unselected keys. `unsampled` is the share of all keys outside the sample.
  const double unsampled = spec.tail() ? 1 - 1.0 / kernels::SlopeStride(job.tokens, job.tokens) : 1;
  layout::BlockLoad block;
  for (const double sparsity : sparsities) {
    const double density = std::max(1 - sparsity, least);
    const bool dense = density > dense_above || job.spec.attention() == v1::ATTENTION_DENSE;
    block.push_back({.density = dense ? 1 : density, .dense = dense});
    for (int64_t parts = 2; !dense && parts <= groups; parts *= 2) {
      block.back().key_unions.push_back(
          1 - unsampled * std::pow(1 - density, std::pow(groups / parts, kUnionExponent)));
    }
  }
  return block;
}

Projection Project(const JobSize& job, const std::vector<layout::BlockLoad>& blocks,
                   const Cluster& cluster) {
  const StepModel step(job, cluster);
  const layout::CostModel& model = step.attention();
  const int heads = static_cast<int>(job.model.heads);
  const layout::BlockLayout even = layout::UlyssesLayout(heads, model.ranks());

  Projection projection;
  std::vector<layout::BlockCost> ulysses;
  std::vector<layout::BlockCost> hybrid;
  std::vector<layout::BlockCost> planned;
  for (const layout::BlockLoad& block : blocks) {
    ulysses.push_back(model.Predict(block, even));
    hybrid.push_back(BestWholeHeadHybrid(model, block).cost);
    projection.blocks.push_back(BestLayout(model, block));
    planned.push_back(projection.blocks.back().cost);
  }
  const std::vector<layout::BlockCost> dense(blocks.size(),
                                             BestLayout(model, layout::DenseBlock(heads)).cost);
  projection.dense = step.Project(dense);
  projection.ulysses = step.Project(ulysses);
  projection.whole_head_hybrid = step.Project(hybrid);
  projection.planned = step.Project(planned);
  projection.rank_memory_bytes = RankMemory(step.job(), cluster, planned);
  return projection;
}

}  // namespace dsv::planner
