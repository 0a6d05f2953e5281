#include "planner/memory_model.h"

#include <algorithm>
#include <cmath>

namespace dsv::planner {

AttentionFootprint FootprintOf(const JobSize& job) {
  const double row = static_cast<double>(job.model.head_dim) * job.element_bytes();
  const auto blocks = static_cast<double>(job.model.blocks);
  // Q, O, dO and dQ; K, V, dK and dV, and fp32 sums of the last two. Every block keeps its
  // log-sum-exps and its selection, a bit for each group and key.
  return {.bytes_per_query = 4 * row + 4 * blocks,
          .bytes_per_key = 4 * row + 8.0 * job.model.head_dim,
          .bytes_per_group_and_key = blocks / 8};
}

MemoryEstimate EstimateMemory(const JobSize& job) {
  const ModelShape& model = job.model;
  const double element = job.element_bytes();
  const double rows = static_cast<double>(job.tokens) * job.clips();
  const double local_rows = rows / job.group_ranks();
  const AttentionFootprint footprint = FootprintOf(job);
  const double heads = std::ceil(static_cast<double>(model.heads) / job.group_ranks());
  const double groups = static_cast<double>(job.tokens) / job.group_size();
  return {.state_bytes = 16.0 * CountParameters(model) / job.spec.parallel().ranks(),
          .saved_bytes = local_rows * element * model.blocks * 2 * model.width(),
          .working_bytes = local_rows * element * (20 * model.width() + 3 * model.ffn_dim),
          .attention_bytes = heads * rows *
                             (footprint.bytes_per_query + footprint.bytes_per_key +
                              groups * footprint.bytes_per_group_and_key)};
}

double AttentionAllowance(const JobSize& job, double memory_bytes) {
  const MemoryEstimate estimate = EstimateMemory(job);
  return estimate.attention_bytes + std::max(0.0, memory_bytes - estimate.total_bytes());
}

}  // namespace dsv::planner
