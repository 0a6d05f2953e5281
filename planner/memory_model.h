// Predicts the most device memory that one rank's tensors take during a step.
//
// It counts what worker/model, worker/parallel and worker/train allocate, and must follow them. The
// CUDA context, NCCL's buffers and the allocator's fragments come on top.

#pragma once

#include <algorithm>

#include "attention/layout/cost_model.h"
#include "planner/workload.h"

namespace dsv::planner {

// Under `recompute: auto` every block is taken to be recomputed: the least that the job can run in.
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

  // At the fullest moment of the block being differentiated, if its layout has this footprint.
  double TotalBytes(double footprint_bytes) const {
    return state_bytes + saved_bytes +
           std::max(mlp_bytes, around_attention_bytes + footprint_bytes);
  }
  double total_bytes() const { return TotalBytes(attention_bytes); }
};

layout::AttentionFootprint FootprintOf(const JobSize& job);

// `memory_bytes`, the device's, decides how many selections and activations stay on it.
MemoryEstimate EstimateMemory(const JobSize& job, double memory_bytes);

// What a layout's footprint may come to on a rank with `memory_bytes`. It is never less than that
// of the layout that the job starts on.
double AttentionAllowance(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
