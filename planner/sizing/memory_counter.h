// Counts the bytes that one rank's tensors take under a given plan. It mirrors what models/ and
// worker/engine allocate, and must change when they do.

#pragma once

#include <cstdint>

#include "planner/sizing/memory_model.h"

namespace dsv::planner {

class MemoryCounter {
 public:
  // `job` must outlive it. `memory_bytes` is the size of the device.
  MemoryCounter(const JobSize& job, double memory_bytes);

  MemoryEstimate Estimate(const MemoryPlan& plan) const;
  // The peak while generating one video.
  double SamplingBytes(int64_t streamed_blocks) const;
  // The size of Q, K, V and the output for the heads that one rank computes. `with_room` adds room
  // for the extra heads that the planner may assign to the rank.
  double FetchedRowBytes(bool with_room) const;

  // The size of one activation of the model's width, over the rank's tokens.
  double Activation() const { return rows_ * model_.width() * job_.element_bytes(); }
  // The number of parameters in one block that are trained.
  double trained_per_block() const { return trained_per_block_; }

 private:
  // Master weights, gradients and sums are fp32, or fp64 in an fp64 job.
  double ExactBytes() const;

  // These return bytes of activations.
  double Hidden() const;
  double Text() const;
  double UnfusedNorms() const;
  double Gathered() const;
  double FirstHalf() const;
  double SecondHalf() const;
  int64_t Offloaded(const MemoryPlan& plan) const;
  double Selections() const;
  double SelectionsOnDevice() const;
  double SavedBytes(const MemoryPlan& plan) const;
  double AttentionBytes(const layout::AttentionFootprint& footprint) const;

  // These return numbers of parameters.
  double Adapters() const;
  double TrainedInBlock() const;
  double Trained() const;

  // These concern the weights and the optimiser's state.
  bool Fp8() const;
  double FrozenBlock() const;
  double FrozenBytes(int64_t streamed_blocks) const;
  double OutsideBlocks() const;
  double FrozenInUse(int64_t streamed_blocks) const;
  double StateBytes(const MemoryPlan& plan) const;

  const JobSize& job_;
  const ModelShape& model_;
  ModelProfile profile_;
  double memory_bytes_;
  bool lora_;
  double shards_;  // The number of ranks that shard one copy of the weights.
  double split_;   // The number of ranks in a tensor-parallel group.
  double trained_per_block_;
  // The tokens of the rank that holds the most, summed over the clips of one micro-batch.
  double rows_ = 0;
};

}  // namespace dsv::planner
