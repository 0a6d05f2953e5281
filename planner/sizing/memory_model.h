// Predicts the most device memory that one rank's tensors take during a step, and chooses what the
// rank keeps, recomputes or leaves on the host. Admission, the planner and the trainer all ask it.
//
// It counts what models/ and worker/engine allocate, and must follow them. The CUDA context, NCCL's
// buffers and the allocator's fragments come on top.

#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/layout/cost_model.h"
#include "planner/sizing/workload.h"

namespace dsv::planner {

// None of these changes a result. By default a block keeps its input and its attention's record on
// the device, beside its weights, and recomputes the rest.
struct MemoryPlan {
  // So many of the last blocks keep all their activations.
  int64_t kept_blocks = 0;
  // So many of the first, among the others, leave their input and attention's output on the host.
  int64_t offloaded_blocks = 0;
  // So many of the last have their frozen weights on the host.
  int64_t streamed_blocks = 0;
  // So many of the first keep their whole gradient between a step's passes, and reduce it once.
  int64_t accumulated_blocks = 0;
  // Each block may hold so much of the rows that attention fetched, and not fetch them again.
  int64_t kept_row_bytes = 0;
};

struct MemoryEstimate {
  // The rank's share of the weights and the optimiser's state, and the whole weights in use.
  double state_bytes = 0;
  // What blocks keep for the backward pass, and the gradients that take its place as that goes on.
  double saved_bytes = 0;
  // What a block's backward pass adds while it is in the MLP, and while it is in self-attention,
  // beyond the AttentionFootprint. The second is negative if the block has freed more by then.
  double mlp_bytes = 0;
  double around_attention_bytes = 0;
  // The fullest rank's AttentionFootprint under the layout that the job starts on.
  double attention_bytes = 0;
  // On the host; no part of the total.
  double host_bytes = 0;

  // At the fullest moment of the block being differentiated, if its layout has this footprint.
  double TotalBytes(double footprint_bytes) const {
    return state_bytes + saved_bytes +
           std::max(mlp_bytes, around_attention_bytes + footprint_bytes);
  }
  double total_bytes() const { return TotalBytes(attention_bytes); }
};

// Of `training.memory_limit_gib`, so much is left for the CUDA context.
inline constexpr double kContextBytes = 1 << 30;

// Throughout, `memory_bytes` is the device's. This is what the job's tensors may take of it.
double UsableBytes(const JobSize& job, double memory_bytes);

layout::AttentionFootprint FootprintOf(const JobSize& job);

// What the job's keys fix, and for the rest: activations, and then frozen weights, leave the device
// until the job fits; with room to spare, `recompute: auto` keeps activations instead, and
// gradients accumulate.
MemoryPlan PlanMemory(const JobSize& job, double memory_bytes);

// The job's `parallel.weight_shards`. If it has none, the fewest that cost little memory, of: one
// context-parallel group within a node, one node, and several whole nodes.
int ChooseWeightShards(const JobSize& job, double memory_bytes, int ranks_per_node);

MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes, const MemoryPlan& plan);
// Under the job's plan, less what it keeps only because there is room.
MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes);

// For generating one video of `job.tokens`, with no gradients.
struct SamplingPlan {
  int64_t streamed_blocks = 0;
  double bytes = 0;
};
SamplingPlan PlanSampling(const JobSize& job, double memory_bytes);

// What a layout's footprint may come to on a rank with `memory_bytes`. It is never less than that
// of the layout that the job starts on.
double AttentionAllowance(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
