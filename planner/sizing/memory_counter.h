// Estimates the bytes that the tensors of one rank (training process) take under a MemoryPlan.
// Update these formulas whenever the allocations in models/ or worker/engine/ change.

#pragma once

#include <cstdint>

#include "planner/sizing/memory_model.h"

namespace dsv::planner {

class MemoryCounter {
 public:
  // `job` must outlive the counter. `memory_bytes` is the device's total memory.
  MemoryCounter(const JobSize& job, double memory_bytes);

  MemoryEstimate Estimate(const MemoryPlan& plan) const;
  // Returns the peak memory while generating a video, with the weights of `streamed_blocks` blocks
  // kept in host memory.
  double SamplingBytes(int64_t streamed_blocks) const;
  // Returns the bytes of Q, K, V and attention's output for the heads that one rank computes in one
  // block. `with_margin` allows for load balancing, which may give a rank extra heads.
  double FetchedRowBytes(bool with_margin) const;

  // Returns the bytes of one [this rank's tokens, model width] activation.
  double Activation() const { return tokens_ * model_.width() * job_.element_bytes(); }
  double trained_per_block() const { return trained_per_block_; }

 private:
  double MlpHiddenBytes() const;
  double TextBytes() const;
  double UnfusedNorms() const;
  double GatheredActivation() const;
  double SavedBeforeAttention() const;
  double SavedAfterAttention() const;
  int64_t OffloadedBlocks(const MemoryPlan& plan) const;
  double Selections() const;
  double SelectionsOnDevice() const;
  double SavedBytes(const MemoryPlan& plan) const;
  double AttentionBytes(const layout::AttentionFootprint& footprint) const;

  // These three functions return numbers of parameters, not bytes.
  double Adapters() const;
  double TrainedInBlock() const;
  double Trained() const;

  bool Fp8() const;
  double FrozenBlock() const;
  double FrozenBytes(int64_t streamed_blocks) const;
  double OutsideBlocks() const;
  double FrozenCopyBytes(int64_t streamed_blocks) const;
  double StateBytes(const MemoryPlan& plan) const;

  const JobSize& job_;
  const ModelShape& model_;
  ModelProfile profile_;
  double memory_bytes_;
  bool lora_;
  double shards_;           // The number of ranks over which FSDP shards the weights.
  double tensor_parallel_;  // The number of ranks in a tensor-parallel group.
  double trained_per_block_;
  // The number of tokens in one micro-batch, on the rank that holds the most tokens.
  double tokens_ = 0;
};

}  // namespace dsv::planner
