// Predicts the peak device memory of one rank (training process), and chooses what to recompute or
// offload so that a job fits. The coordinator, `dsv plan` and the trainer all use it. In every
// function, `memory_bytes` is the device's total memory.

#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/layout/cost_model.h"
#include "planner/sizing/memory_budget.h"
#include "planner/sizing/workload.h"

namespace dsv::planner {

// Says what a rank keeps, recomputes and offloads. None of these choices changes results. By
// default a block saves only its input and its attention's output, and recomputes all else.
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
  // The memory per block for keeping the Q, K, V and output that attention exchanged with other
  // ranks. Whatever is kept need not be sent again in the backward pass.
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
  // `attention_bytes`. It is negative if the block has by then freed more than it has allocated.
  double around_attention_bytes = 0;
  // Attention's own buffers on the rank where they are largest. They depend on the layout (how
  // attention's work is assigned to ranks), and this figure is for the job's initial layout.
  double attention_bytes = 0;
  // The host memory for offloaded tensors. It is not part of the totals below.
  double host_bytes = 0;

  // Returns the peak memory if attention's own buffers take `footprint_bytes`.
  double TotalBytes(double footprint_bytes) const {
    return state_bytes + saved_bytes +
           std::max(mlp_bytes, around_attention_bytes + footprint_bytes);
  }
  double total_bytes() const { return TotalBytes(attention_bytes); }
};

layout::AttentionFootprint FootprintOf(const JobSize& job);

// Returns a plan that obeys the job's memory settings and fills in the unset ones. If the job does
// not fit, the plan offloads activations first and frozen weights second. Any memory that is left
// over goes to less recomputation (under `recompute: auto`) and on `accumulated_blocks`.
MemoryPlan PlanMemory(const JobSize& job, double memory_bytes);

// Returns the number of ranks over which FSDP shards the weights. Unless the job sets it, this is
// the smallest group that needs little more memory than sharding over all ranks. The candidates are
// one context-parallel group (if it fits in a node), one node, and several nodes.
int ChooseWeightShards(const JobSize& job, double memory_bytes, int ranks_per_node);

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes, const MemoryPlan& plan);
// Estimates the job's memory without the optional uses that PlanMemory finds for spare memory.
MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes);

// The number of blocks whose weights stay in host memory, and the peak device memory, when
// generating one video of `job.tokens` tokens.
struct SamplingPlan {
  int64_t streamed_blocks = 0;
  double bytes = 0;
};
SamplingPlan PlanSampling(const JobSize& job, double memory_bytes);

// Returns the most memory that attention's own buffers may take on one rank under any layout. It is
// at least MemoryEstimate::attention_bytes.
double AttentionAllowance(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
