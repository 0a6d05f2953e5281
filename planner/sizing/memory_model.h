// Predicts the peak device memory of one rank (training process), and chooses what to recompute or
// offload so that a job fits. The coordinator, `dsv plan` and the trainer all use these functions.
// In every function, `memory_bytes` is the device's total memory.

#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/layout/cost_model.h"
#include "planner/sizing/memory_budget.h"
#include "planner/sizing/workload.h"

namespace dsv::planner {

// Says which tensors a rank keeps, recomputes or offloads to host memory, none of which changes
// results. By default a transformer block saves only its input and its attention's output.
struct MemoryPlan {
  // The number of trailing blocks that keep all their activations instead of recomputing them.
  int64_t kept_blocks = 0;
  // The number of leading blocks whose saved activations move to host memory.
  int64_t offloaded_blocks = 0;
  // The number of trailing blocks whose frozen weights stay in host memory until they are needed.
  int64_t streamed_blocks = 0;
  // The number of leading blocks that keep an unsharded gradient across a step's micro-batches, so
  // that FSDP reduce-scatters it only once per step.
  int64_t accumulated_blocks = 0;
  // The bytes per block in which a rank may keep the Q, K, V and output that attention exchanged
  // with other ranks, so that the backward pass need not fetch these tensors again.
  int64_t kept_row_bytes = 0;
};

struct MemoryEstimate {
  // The rank's shard of the weights and the optimiser's state, plus the unsharded weights in use.
  double state_bytes = 0;
  // The saved activations, and the gradients that replace them during the backward pass.
  double saved_bytes = 0;
  // The temporary memory of the backward pass through one block's MLP.
  double mlp_bytes = 0;
  // The temporary memory of the backward pass through one block's self-attention, excluding
  // `attention_bytes`, minus the saved activations that the block has freed. It may be negative.
  double around_attention_bytes = 0;
  // The buffers that attention allocates, on the rank where they are largest, under the job's
  // initial layout (the assignment of attention's work to ranks).
  double attention_bytes = 0;
  // The host memory for offloaded tensors, which TotalBytes and total_bytes do not count.
  double host_bytes = 0;

  // Returns the peak device memory with `footprint_bytes` in place of `attention_bytes`.
  double TotalBytes(double footprint_bytes) const {
    return state_bytes + saved_bytes +
           std::max(mlp_bytes, around_attention_bytes + footprint_bytes);
  }
  double total_bytes() const { return TotalBytes(attention_bytes); }
};

layout::AttentionFootprint FootprintOf(const JobSize& job);

// Returns a plan that obeys the job's memory settings and chooses the unset ones. If the job does
// not fit, the plan offloads activations first and frozen weights second. Spare memory goes to
// `kept_row_bytes`, `accumulated_blocks` and, under `recompute: auto`, `kept_blocks`.
MemoryPlan PlanMemory(const JobSize& job, double memory_bytes);

// Returns the number of ranks over which FSDP shards the weights. Unless the job sets
// `parallel.weight_shards`, the result is the smallest group that needs little more memory per rank
// than sharding over all ranks. The candidate groups are the ranks that share a clip (if they fit
// in a node), one node, and several nodes.
int ChooseWeightShards(const JobSize& job, double memory_bytes, int ranks_per_node);

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes, const MemoryPlan& plan);
// Estimates one rank's memory under PlanMemory's plan, before that plan spends any spare memory.
MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes);

// For generating one video of `job.tokens` tokens: `streamed_blocks` is the number of blocks whose
// weights stay in host memory, and `bytes` is the peak device memory.
struct SamplingPlan {
  int64_t streamed_blocks = 0;
  double bytes = 0;
};
SamplingPlan PlanSampling(const JobSize& job, double memory_bytes);

// Returns the limit, in bytes, on the buffers that attention allocates on one rank. A layout must
// stay within the limit, which is at least MemoryEstimate::attention_bytes.
double AttentionAllowance(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
