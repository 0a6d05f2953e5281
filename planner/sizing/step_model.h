// Predicts the time of a whole training step from the times of self-attention, of each transformer
// block's other layers, and of the communication for tensor parallelism and FSDP.

#pragma once

#include <vector>

#include "attention/layout/cost_model.h"
#include "dsv/v1/layout.pb.h"
#include "planner/sizing/devices.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {

// A cluster of identical nodes. A job's ranks (one for each GPU) fill the nodes in order.
struct Cluster {
  int gpus_per_node = 8;
  layout::Links links;
  double memory_bytes = 0;  // The memory of one GPU.
  Device device = Devices().front();
};

struct StepProjection {
  v1::LayoutCost attention;
  // The time that the step spends waiting for transfers that do not overlap with compute.
  double communication_seconds = 0;
  // The total time of attention's transfers in a step, and the part that overlaps with compute.
  double attention_link_seconds = 0;
  double hidden_link_seconds = 0;
  // The bytes that attention sends between nodes in one step, summed over all ranks.
  double bytes_between_nodes = 0;
  double step_seconds = 0;
};

class StepModel {
 public:
  // If the job does not set `parallel.weight_shards`, ChooseWeightShards picks the value.
  StepModel(JobSize job, const Cluster& cluster);

  const JobSize& job() const { return job_; }
  const layout::CostModel& attention() const { return attention_; }

  // Predicts a step. `blocks` holds attention's cost in each transformer block for one micro-batch.
  StepProjection Project(const std::vector<layout::BlockCost>& blocks) const;

 private:
  struct LinkSeconds {
    double intra_node = 0;
    double inter_node = 0;
  };

  void AddRing(int ranks, int stride, double bytes, LinkSeconds& seconds) const;
  double TensorParallelSeconds() const;

  JobSize job_;
  Cluster cluster_;
  MemoryPlan memory_;
  layout::CostModel attention_;
};

}  // namespace dsv::planner
