#include "planner/sizing/memory_model.h"

#include <algorithm>
#include <cmath>

#include "planner/sizing/memory_counter.h"

namespace dsv::planner {
namespace {

// We offload to host memory until a rank's tensors take at most this share of UsableBytes. The
// remainder is left for fragmentation and for libraries' workspaces.
constexpr double kMaxTensorShare = 0.85;
// We keep extra activations, to avoid recomputing them, only until a rank's tensors fill this share
// of the usable memory that remains after the weights and the optimiser's state.
constexpr double kKeptActivationShare = 0.75;
// Replicating the weights and keeping unsharded gradients both save communication. Each of the two
// may take this share of UsableBytes before we spend any memory on avoiding recomputation.
constexpr double kCommunicationSavingShare = 1.0 / 8;

// Returns the smallest n from `least` to `most` for which `enough(n)` is true, or else `most`.
int64_t Fewest(int64_t least, int64_t most, const auto& enough) {
  // Try `least` first, because bisection could miss it: offloading one block's weights needs more
  // device memory than offloading none, so `enough` may be true for 0 but false for 1.
  if (enough(least)) return least;
  while (least < most) {
    const int64_t middle = (least + most) / 2;
    if (enough(middle)) {
      most = middle;
    } else {
      least = middle + 1;
    }
  }
  return most;
}

// Returns the default number of blocks that offload their activations. Long clips offload even if
// they would fit, because the copies overlap with compute. If N blocks' saved activations fill an
// eighth of the usable memory, up to N blocks offload, provided that N others stay on the device.
int64_t DefaultOffloadedBlocks(const JobSize& job, double memory_bytes,
                               const MemoryCounter& counter) {
  if (job.on_cpu() || counter.Activation() == 0) return 0;
  const double eighth = std::floor(UsableBytes(job, memory_bytes) / 8 / (2 * counter.Activation()));
  return static_cast<int64_t>(std::clamp(job.model.blocks - eighth, 0.0, eighth));
}

// Returns the plan that recomputes all that the job allows, and offloads until the job fits.
MemoryPlan MinimalPlan(const JobSize& job, double memory_bytes, const MemoryCounter& counter) {
  const v1::TrainingSpec& spec = job.spec.training();
  const int64_t blocks = job.model.blocks;
  MemoryPlan plan{
      .kept_blocks = spec.recompute() == v1::RECOMPUTE_NONE ? blocks : 0,
      .offloaded_blocks = spec.has_offload_blocks()
                              ? spec.offload_blocks()
                              : DefaultOffloadedBlocks(job, memory_bytes, counter),
      .streamed_blocks = std::min<int64_t>(spec.stream_blocks(), blocks),
      .accumulated_blocks = std::min<int64_t>(job.spec.parallel().accumulate_blocks(), blocks)};
  plan.offloaded_blocks = std::min(plan.offloaded_blocks, blocks - plan.kept_blocks);
  if (job.on_cpu() || memory_bytes <= 0) return plan;

  const auto raise = [&](int64_t MemoryPlan::* count, int64_t most) {
    plan.*count = Fewest(plan.*count, most, [&](int64_t value) {
      MemoryPlan tried = plan;
      tried.*count = value;
      return counter.Estimate(tried).total_bytes() <=
             kMaxTensorShare * UsableBytes(job, memory_bytes);
    });
  };
  // Offload activations before weights, because activations are copied back to the GPU only for the
  // backward pass, whereas weights are copied for both the forward and the backward pass.
  if (!spec.has_offload_blocks()) raise(&MemoryPlan::offloaded_blocks, blocks - plan.kept_blocks);
  if (!spec.has_stream_blocks() && job.spec.lora().rank() > 0) {
    raise(&MemoryPlan::streamed_blocks, blocks);
  }
  return plan;
}

}  // namespace

layout::AttentionFootprint FootprintOf(const JobSize& job) {
  const double row = static_cast<double>(job.model.head_dim) * job.element_bytes();
  // `lists` is the bytes per query of the 32-bit indices of each query group's selected keys.
  const double lists = job.spec.attention() == v1::ATTENTION_DENSE
                           ? 0
                           : 4 * job.density() * job.tokens / job.group_size();
  if (job.group_ranks() > 1) {
    const layout::AttentionFootprint rows = layout::ExchangeFootprint(row);
    return {.bytes_per_query = rows.bytes_per_query + lists, .bytes_per_key = rows.bytes_per_key};
  }
  // If one rank has the whole clip, nothing is exchanged. Besides the lists of keys, attention then
  // allocates only dQ, dK, dV, and full-precision accumulators for dK and dV.
  return {.bytes_per_query = row + lists,
          .bytes_per_key = 2 * (row + job.master_bytes() * job.model.head_dim)};
}

MemoryPlan PlanMemory(const JobSize& job, double memory_bytes) {
  const MemoryCounter counter(job, memory_bytes);
  const double usable = UsableBytes(job, memory_bytes);
  MemoryPlan plan = MinimalPlan(job, memory_bytes, counter);
  const MemoryEstimate least = counter.Estimate(plan);
  const double room = std::min(std::lerp(least.state_bytes, usable, kKeptActivationShare),
                               kMaxTensorShare * usable);
  const auto fill = [&](MemoryPlan filled, int64_t MemoryPlan::* count, double bytes) {
    const int64_t too_many = Fewest(filled.*count + 1, job.model.blocks + 1, [&](int64_t value) {
      filled.*count = value;
      return counter.Estimate(filled).total_bytes() > bytes;
    });
    filled.*count = too_many - 1;
    return filled;
  };

  // Keeping fetched tensors until the backward pass cuts attention's traffic by a third.
  if (const double spare = (room - least.total_bytes()) / job.model.blocks;
      job.group_ranks() > 1 && spare >= counter.FetchedRowBytes(/*with_margin=*/false)) {
    plan.kept_row_bytes = static_cast<int64_t>(std::min(spare, counter.FetchedRowBytes(true)));
  }
  const bool accumulates = !job.spec.parallel().has_accumulate_blocks() && job.passes() > 1 &&
                           job.mesh().weight_shards > 1;
  if (accumulates) {
    plan = fill(
        plan, &MemoryPlan::accumulated_blocks,
        std::min(room, counter.Estimate(plan).total_bytes() + kCommunicationSavingShare * usable));
  }
  if (const v1::TrainingSpec& spec = job.spec.training(); spec.recompute() == v1::RECOMPUTE_AUTO) {
    // Drop the default offloading if there is room, without offloading, to skip some recomputation.
    MemoryPlan keeping = plan;
    if (!spec.has_offload_blocks()) keeping.offloaded_blocks = 0;
    keeping = fill(keeping, &MemoryPlan::kept_blocks, room);
    if (keeping.kept_blocks > 0) plan = keeping;
  }
  return accumulates ? fill(plan, &MemoryPlan::accumulated_blocks, room) : plan;
}

int ChooseWeightShards(const JobSize& job, double memory_bytes, int ranks_per_node) {
  const MeshShape mesh = job.mesh();
  if (job.spec.parallel().has_weight_shards()) return mesh.weight_shards;
  const double usable = UsableBytes(job, memory_bytes);
  const MemoryEstimate least = EstimateMemory(job, memory_bytes);
  JobSize replicated = job;
  for (int shards = mesh.tensor_parallel; shards < mesh.ranks; shards += mesh.tensor_parallel) {
    const bool own_copy = shards == mesh.context_ranks() && ranks_per_node % shards == 0;
    if (mesh.ranks % shards != 0 || (!own_copy && shards % ranks_per_node != 0)) continue;
    replicated.spec.mutable_parallel()->set_weight_shards(shards);
    const MemoryEstimate needed = EstimateMemory(replicated, memory_bytes);
    const double most = std::min(least.total_bytes() + kCommunicationSavingShare * usable,
                                 kMaxTensorShare * usable);
    if (needed.total_bytes() <= most && needed.host_bytes <= least.host_bytes) return shards;
  }
  return mesh.ranks;
}

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes, const MemoryPlan& plan) {
  return MemoryCounter(job, memory_bytes).Estimate(plan);
}

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes) {
  const MemoryCounter counter(job, memory_bytes);
  return counter.Estimate(MinimalPlan(job, memory_bytes, counter));
}

SamplingPlan PlanSampling(const JobSize& job, double memory_bytes) {
  const MemoryCounter counter(job, memory_bytes);
  const int64_t streamed = Fewest(0, job.on_cpu() ? 0 : job.model.blocks, [&](int64_t blocks) {
    return counter.SamplingBytes(blocks) <= kMaxTensorShare * UsableBytes(job, memory_bytes);
  });
  return {streamed, counter.SamplingBytes(streamed)};
}

double AttentionAllowance(const JobSize& job, double memory_bytes) {
  const MemoryEstimate estimate = EstimateMemory(job, memory_bytes);
  double spare = std::max(0.0, UsableBytes(job, memory_bytes) - estimate.total_bytes());
  // PlanMemory may spend kKeptActivationShare of the spare memory on keeping activations or
  // unsharded gradients. In that case attention's buffers get only the remainder.
  const bool may_accumulate = job.passes() > 1 && !job.spec.parallel().has_accumulate_blocks();
  if (job.spec.training().recompute() == v1::RECOMPUTE_AUTO || may_accumulate) {
    spare *= 1 - kKeptActivationShare;
  } else {
    spare -= static_cast<double>(job.model.blocks) * PlanMemory(job, memory_bytes).kept_row_bytes;
  }
  // The MLP's and attention's temporary tensors never exist at the same time, so attention's may
  // grow to the size of the MLP's without raising the peak memory.
  return std::max(estimate.attention_bytes, estimate.mlp_bytes - estimate.around_attention_bytes) +
         spare;
}

}  // namespace dsv::planner
