// Predicts the most device memory that one rank holds during a step.

#pragma once

#include "planner/cost_model.h"
#include "planner/workload.h"

namespace dsv::planner {

// One rank's peak, which comes early in the backward pass. Under `recompute: auto` it is that of
// recomputing every block, the least that the job can run in.
struct MemoryEstimate {
  // Weights, gradients and the optimiser's state.
  double state_bytes = 0;
  // What the blocks keep for the backward pass.
  double saved_bytes = 0;
  // The block being differentiated, without its self-attention's buffers.
  double working_bytes = 0;
  // What depends on the layout, for the layout that the job starts on.
  double attention_bytes = 0;

  double total_bytes() const { return state_bytes + saved_bytes + working_bytes + attention_bytes; }
};

AttentionFootprint FootprintOf(const JobSize& job);

MemoryEstimate EstimateMemory(const JobSize& job);

// What a layout's footprint may come to on a rank with `memory_bytes`. It is never less than that
// of the layout that the job starts on.
double AttentionAllowance(const JobSize& job, double memory_bytes);

}  // namespace dsv::planner
