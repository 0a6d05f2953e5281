// Compares layouts by their simulated step, for a cluster that need not exist.

#pragma once

#include <vector>

#include "attention/layout/search/candidates.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {

struct Projection {
  // With the best layout found for dense heads.
  StepProjection dense;
  StepProjection ulysses;
  StepProjection whole_head_hybrid;
  StepProjection planned;
  std::vector<layout::BlockPlan> blocks;
  // Under the planned layout, by rank of a context-parallel group.
  std::vector<double> rank_memory_bytes;
};

// The heads of a block as a job would run them, from their sparsities in [0, 1]: no sparser than a
// group's own tokens and the tail allow, and dense where that is faster. Key unions are estimated.
layout::BlockLoad HeadsFromSparsities(const JobSize& job, const std::vector<double>& sparsities);

// `blocks` has one entry for each of the model's.
Projection Project(const JobSize& job, const std::vector<layout::BlockLoad>& blocks,
                   const Cluster& cluster);

}  // namespace dsv::planner
