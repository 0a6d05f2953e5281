// Decides how this rank (training process) fits its job into GPU memory. It measures the free
// memory, and asks planner/sizing/memory_model.h which memory savings are needed: recomputing
// activations, offloading them to the host, or keeping frozen weights on the host.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "planner/sizing/memory_model.h"
#include "worker/engine/mesh.h"

namespace dsv::trainer {

// Construct this after Mesh::Divide and before the model. At that point NCCL has allocated its
// buffers and no tensor exists yet, so all the free memory is available for the job's tensors.
class RankMemory {
 public:
  // The constructor runs collectives, so every rank must call it. Throws JobError if the tensors
  // that need offloading would not fit in host memory.
  RankMemory(planner::JobSize job, const Mesh& mesh);

  // The job's `parallel` settings, with `accumulate_blocks` filled in. That is the number of blocks
  // that keep an unsharded gradient between micro-batches, and all ranks use the same value.
  const v1::ParallelSpec& parallel() const { return job_.spec.parallel(); }

  // `plan` returns the memory savings for the job's largest clip. PlanFor returns the savings for a
  // smaller clip, which may need fewer. Both plans keep the same weights on the host.
  const planner::MemoryPlan& plan() const { return plan_; }
  planner::MemoryPlan PlanFor(int64_t tokens) const;

  // Returns a message for the user that says what is offloaded to the host, or "" if nothing is.
  std::string MemorySavings() const;
  int64_t PredictedPeakBytes() const;  // It is 0 on the CPU.
  // Returns the GPU memory that another process, such as a video decoder, can take while the job
  // trains.
  double SpareBytes() const;

  const planner::JobSize& job() const { return job_; }
  // Returns the bytes by which attention's buffers may grow when its work is later rebalanced
  // between ranks. All ranks return the same value, that of the rank with the least room.
  double layout_spare_bytes() const { return layout_spare_bytes_; }

 private:
  planner::JobSize job_;
  double memory_bytes_ = 0;
  planner::MemoryPlan plan_;
  double layout_spare_bytes_ = 0;
};

// Returns the number of ranks that FSDP shards the weights over. It is the job's
// `parallel.weight_shards` if that is set, and otherwise the largest number that
// planner::ChooseWeightShards picks on any rank. Every rank must call it.
int AgreeOnWeightShards(planner::JobSize job, const Mesh& mesh);

// Returns the device's total memory. It also sets `job`'s kind of device, and sets its
// `training.memory_limit_gib` so that memory plans use only the memory that is actually free.
double MeasureDevice(const Mesh& mesh, planner::JobSize& job);

}  // namespace dsv::trainer
