#pragma once

#include <utility>

#include "attention/exchange/process_group.h"
#include "models/tensor_group.h"

namespace dsv::trainer {

// Runs the collectives of tensor parallelism on a process group. Each call blocks the thread for
// CPU tensors, and only the current stream for GPU tensors.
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
