#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::model {

// The ranks that split the blocks' matrices between them. All make the same calls in the same
// order, with tensors of one size. Autograd sees none of the calls.
class TensorGroup {
 public:
  virtual ~TensorGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Every rank's `x`, joined along `axis`.
  virtual at::Tensor AllGather(const at::Tensor& x, int64_t axis) const = 0;
  // This rank's part, along `axis`, of the sum of every rank's `x`.
  virtual at::Tensor ReduceScatter(const at::Tensor& x, int64_t axis) const = 0;
  // This rank's parts, along `cut`, of every rank's `x`, joined along `join`.
  virtual at::Tensor AllToAll(const at::Tensor& x, int64_t cut, int64_t join) const = 0;
};

}  // namespace dsv::model
