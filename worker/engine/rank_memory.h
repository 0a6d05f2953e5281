// Decides how this rank (training process) fits its job into GPU memory. RankMemory measures the
// free memory, and asks planner/sizing/memory_model.h for a plan that says which memory savings to
// use: recomputing activations, offloading them to the host, or keeping frozen weights on the host.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "planner/sizing/memory_model.h"
#include "worker/engine/mesh.h"

namespace dsv::trainer {

// Construct this after Mesh::Divide and before creating the model. At that point NCCL has allocated
// its buffers and no tensor exists yet, so all the free memory is available for the job's tensors.
class RankMemory {
 public:
  // The constructor runs collectives, so every rank must call it. Throws JobError if the tensors
  // that need offloading would not fit in host memory.
  RankMemory(planner::JobSize job, const Mesh& mesh);

  // The job's `parallel` settings, with `accumulate_blocks` set to the same value on all ranks.
  // That setting counts the transformer blocks that keep an unsharded gradient between
  // micro-batches.
  const v1::ParallelSpec& parallel() const { return job_.spec.parallel(); }

  // `plan` returns the memory plan for the job's largest clip. PlanFor returns the plan for a clip
  // of `tokens` tokens, which may need fewer savings. All plans keep the same weights on the host.
  const planner::MemoryPlan& plan() const { return plan_; }
  planner::MemoryPlan PlanFor(int64_t tokens) const;

  // Returns a message for the user that says what is offloaded to the host, or "" if nothing is.
  std::string MemorySavings() const;
  int64_t PredictedPeakBytes() const;  // The predicted peak GPU memory, or 0 on the CPU.
  // Returns the GPU memory left during training for another process, such as a video decoder.
  double SpareBytes() const;

  const planner::JobSize& job() const { return job_; }
  // Returns the bytes by which attention's buffers may grow when attention's work is later
  // rebalanced between ranks. Every rank returns the minimum over all ranks.
  double layout_spare_bytes() const { return layout_spare_bytes_; }

 private:
  planner::JobSize job_;
  double memory_bytes_ = 0;
  planner::MemoryPlan plan_;
  double layout_spare_bytes_ = 0;
};

// Returns the number of ranks to shard the weights over: the job's `parallel.weight_shards` if set,
// and otherwise the largest result of planner::ChooseWeightShards on any rank. Every rank must call
// this function.
int AgreeOnWeightShards(planner::JobSize job, const Mesh& mesh);

// Returns the device's total memory in bytes, and sets `scheduling.device` in `job` to CPU or GPU.
// On a GPU, it also sets `training.memory_limit_gib` so that plans use only memory that is free.
double MeasureDevice(const Mesh& mesh, planner::JobSize& job);

}  // namespace dsv::trainer
