// Simulates a training step under several layouts, for `dsv plan` to print. A layout assigns
// attention's work to ranks (training processes); see attention/layout/layout.h.

#pragma once

#include <vector>

#include "attention/layout/search/candidates.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {

struct Projection {
  // `dense` uses dense attention with its best layout. The others use sparse attention: `ulysses`
  // splits the heads evenly, `whole_head_hybrid` also cuts every head's queries into equal slices,
  // and `planned` uses the best layout that the search finds.
  StepProjection dense;
  StepProjection ulysses;
  StepProjection whole_head_hybrid;
  StepProjection planned;
  // Each block's layout in the `planned` step.
  std::vector<layout::BlockPlan> blocks;
  // The peak memory of each rank of a context-parallel group in the `planned` step.
  std::vector<double> rank_memory_bytes;
};

// Converts the sparsities (0 to 1) of a block's heads into the cost model's input. A head attends
// to the fraction (1 - sparsity) of the keys, but to no fewer than the kernels' minimum. It is
// marked dense if dense attention is faster. The overlap between different queries' keys is
// estimated rather than measured.
layout::BlockLoad HeadsFromSparsities(const JobSize& job, const std::vector<double>& sparsities,
                                      const Device& device);

// `blocks` has one entry for each of the model's blocks, with the densities of its heads.
Projection Project(const JobSize& job, const std::vector<layout::BlockLoad>& blocks,
                   const Cluster& cluster);

}  // namespace dsv::planner
