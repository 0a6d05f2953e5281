// Applies the memory model to the memory that this rank's device really has free.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "planner/sizing/memory_model.h"
#include "worker/engine/mesh.h"

namespace dsv::trainer {

// Make it after Mesh::Divide and before the model, so that NCCL has its memory and no tensor does.
class RankMemory {
 public:
  // Every rank makes one. Throws JobError if the host cannot hold what must leave the device.
  RankMemory(planner::JobSize job, const Mesh& mesh);

  // The job's keys, with `accumulate_blocks` as the ranks have agreed.
  const v1::ParallelSpec& parallel() const { return job_.spec.parallel(); }

  // The plan for the job's largest clip, which also decides where the weights are kept.
  const planner::MemoryPlan& plan() const { return plan_; }
  planner::MemoryPlan PlanFor(int64_t tokens) const;

  // Describes the memory savings to the user. It is empty if the job needs none.
  std::string MemorySavings() const;
  int64_t PredictedPeakBytes() const;  // 0 on the CPU.
  // The GPU memory that another process can take while the job trains.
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

// Returns the job's `parallel.weight_shards`, or else the fewest shards that every rank has room
// for. Every rank calls it.
int AgreeOnWeightShards(planner::JobSize job, const Mesh& mesh);

// Returns the device's total memory. It also sets the job's device, and sets its memory limit so
// that planner::UsableBytes gives what this rank's tensors can really take.
double MeasureDevice(const Mesh& mesh, planner::JobSize& job);

}  // namespace dsv::trainer
