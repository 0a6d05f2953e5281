// Simulates a training step under several layouts, for `dsv plan` to print. A layout assigns
// attention's work to ranks (training processes); see attention/layout/layout.h.

#pragma once

#include <vector>

#include "attention/layout/search/candidates.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {

struct Projection {
  // `dense` is the step with dense attention under its best layout. The other three steps use
  // sparse attention: `ulysses` gives each rank an equal number of heads, `whole_head_hybrid` also
  // cuts every head's queries into equal slices, and `planned` uses the result of BestLayout.
  StepProjection dense;
  StepProjection ulysses;
  StepProjection whole_head_hybrid;
  StepProjection planned;
  // Each block's layout in the `planned` step.
  std::vector<layout::BlockPlan> blocks;
  // The peak memory, in the `planned` step, of each of the ranks that share one clip.
  std::vector<double> rank_memory_bytes;
};

// Converts the sparsities (0 to 1) of a block's heads into the cost model's input. A head's
// density, the share of the keys that it attends to, is 1 - sparsity, but at least
// `job.group_size()` / `job.tokens`, plus layout::kTailShare if `sparsity.tail` is on. The head is
// marked dense above the density `sparsity.dense_above`, by default where dense attention becomes
// faster. The result also estimates how many selected keys different queries have in common.
layout::BlockLoad HeadsFromSparsities(const JobSize& job, const std::vector<double>& sparsities,
                                      const Device& device);

// Simulates the job's step. `blocks` holds HeadsFromSparsities' result for each transformer block.
Projection Project(const JobSize& job, const std::vector<layout::BlockLoad>& blocks,
                   const Cluster& cluster);

}  // namespace dsv::planner
