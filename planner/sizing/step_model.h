// A whole training step on H100s: attention as the cost model prices it, the rest of each block,
// and the transfers of tensor parallelism and of the weights.

#pragma once

#include <vector>

#include "attention/layout/cost_model.h"
#include "dsv/v1/layout.pb.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {

// A job's ranks fill its nodes in order.
struct Cluster {
  int gpus_per_node = 8;
  layout::Links links;
  double memory_bytes = 0;
};

struct StepProjection {
  v1::LayoutCost attention;
  // What the links add to the step's compute, for attention or for anything else.
  double communication_seconds = 0;
  // Attention's time on the links, and the part of it that compute hides.
  double attention_link_seconds = 0;
  double hidden_link_seconds = 0;
  // That attention sends, over all ranks.
  double bytes_between_nodes = 0;
  double step_seconds = 0;
};

class StepModel {
 public:
  // Weights are sharded as the job's ranks would choose, unless it says how.
  StepModel(JobSize job, const Cluster& cluster);

  const JobSize& job() const { return job_; }
  const layout::CostModel& attention() const { return attention_; }

  // `blocks` has one entry for each of the model's.
  StepProjection Project(const std::vector<layout::BlockCost>& blocks) const;

 private:
  // On each kind of link.
  struct LinkSeconds {
    double intra_node = 0;
    double inter_node = 0;
  };

  void AddRing(int ranks, int stride, double bytes, LinkSeconds& seconds) const;
  double TensorParallelSeconds() const;
  double TrainedInBlock() const;

  JobSize job_;
  Cluster cluster_;
  MemoryPlan memory_;
  layout::CostModel attention_;
};

}  // namespace dsv::planner
