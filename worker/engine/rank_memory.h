// The memory model, applied to this rank's device as it is.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "planner/sizing/memory_model.h"
#include "worker/engine/mesh.h"

namespace dsv::trainer {

// Make it before the model, while the device holds nothing of the job's.
class RankMemory {
 public:
  // Every rank makes one. Throws JobError if the host cannot hold what must leave the device.
  RankMemory(planner::JobSize job, const Mesh& mesh);

  // The job's keys, with `accumulate_blocks` as the ranks have agreed.
  const v1::ParallelSpec& parallel() const { return job_.spec.parallel(); }

  // For the job's largest clip. It fixes where the weights are.
  const planner::MemoryPlan& plan() const { return plan_; }
  planner::MemoryPlan PlanFor(int64_t tokens) const;

  // For people; empty if the job needs none.
  std::string MemorySavings() const;
  int64_t PredictedPeakBytes() const;  // 0 on the CPU.
  // What another process can take of a GPU while the job trains.
  double SpareBytes() const;

  const planner::JobSize& job() const { return job_; }
  // How much more memory than the starting layout another layout may take, on the rank that has the
  // least room.
  double layout_spare_bytes() const { return layout_spare_bytes_; }

 private:
  planner::JobSize job_;
  double memory_bytes_ = 0;
  planner::MemoryPlan plan_;
  double layout_spare_bytes_ = 0;
};

// The job's, or else the fewest that every rank has room for. Every rank calls it.
int AgreeOnWeightShards(planner::JobSize job, const Mesh& mesh);

// The memory of `device`. It sets the job's device, and lowers its limit to what others have left.
double MeasureDevice(c10::Device device, planner::JobSize& job);

}  // namespace dsv::trainer
