// Simulates a training step on H100s, for a cluster that need not exist.

#pragma once

#include <vector>

#include "attention/layout/candidates.h"
#include "attention/layout/links.h"
#include "dsv/v1/layout.pb.h"
#include "planner/memory_model.h"
#include "planner/workload.h"

namespace dsv::planner {

struct Cluster {
  int gpus_per_node = 8;
  layout::Links links;
  double memory_bytes = 0;
};

struct StepProjection {
  v1::LayoutCost attention;
  // The part of attention's time that is spent on the links.
  double communication_seconds = 0;
  double step_seconds = 0;
};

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

// `blocks` has one entry for each of the model's. The job's ranks fill nodes in order.
Projection Project(const JobSize& job, const std::vector<layout::BlockLoad>& blocks,
                   const Cluster& cluster);

}  // namespace dsv::planner
