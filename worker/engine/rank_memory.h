// The memory model, applied to this rank's device as it is.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "planner/memory_model.h"

namespace dsv::trainer {

// Make it before the model, while the device holds nothing of the job's.
class RankMemory {
 public:
  // Throws JobError if the host cannot hold what must leave the device.
  RankMemory(planner::JobSize job, c10::Device device);

  // For the job's largest clip. It fixes where the weights are.
  const planner::MemoryPlan& plan() const { return plan_; }
  planner::MemoryPlan PlanFor(int64_t tokens) const;

  // For people; empty if the job needs none.
  std::string Remedies() const;
  int64_t PredictedPeakBytes() const;  // 0 on the CPU.
  // What another process can take of a GPU while the job trains.
  double SpareBytes() const;

 private:
  planner::JobSize job_;
  double memory_bytes_ = 0;
  planner::MemoryPlan plan_;
};

// The memory of `device`. It sets the job's device, and lowers its limit to what others have left.
double MeasureDevice(c10::Device device, planner::JobSize& job);

}  // namespace dsv::trainer
