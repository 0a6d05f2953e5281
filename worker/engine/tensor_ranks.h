#pragma once

#include <utility>

#include "attention/exchange/process_group.h"
#include "models/tensor_group.h"

namespace dsv::trainer {

// Runs tensor parallelism's collectives on a process group. With CPU tensors, each method blocks.
// With GPU tensors, each method returns at once, and the current CUDA stream waits for the result.
class TensorRanks : public model::TensorGroup {
 public:
  explicit TensorRanks(attention::ProcessGroup ranks) : ranks_(std::move(ranks)) {}

  int rank() const override { return ranks_.rank(); }
  int size() const override { return ranks_.size(); }

  at::Tensor AllGather(const at::Tensor& x, int64_t axis) const override;
  at::Tensor ReduceScatter(const at::Tensor& x, int64_t axis) const override;
  at::Tensor AllToAll(const at::Tensor& x, int64_t cut, int64_t join) const override;

 private:
  attention::ProcessGroup ranks_;
};

}  // namespace dsv::trainer
