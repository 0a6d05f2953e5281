// Working on some of a block's heads.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace dsv::sparsity {

struct HeadSet {
  int64_t block = 0;
  std::vector<int64_t> heads;  // Ascending, as the tensors that go with them are.

  static HeadSet Consecutive(int64_t block, int64_t first, int64_t count);

  int64_t size() const { return std::ssize(heads); }
  // These heads' entries of a tensor or a list that has one for each head of the block. The tensor
  // is a view if the heads are consecutive.
  at::Tensor Take(const at::Tensor& by_head) const;
  std::vector<int64_t> Take(const std::vector<int64_t>& by_head) const;
};

// left @ right, both [batch, heads, rows, columns]. Unlike at::matmul it does not copy operands
// whose heads are interleaved.
at::Tensor HeadMatmul(const at::Tensor& left, const at::Tensor& right);

}  // namespace dsv::sparsity
