// These helpers work on a subset of one transformer block's attention heads.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace dsv::sparsity {

struct HeadSet {
  int64_t block = 0;
  // The heads' indices, ascending. Tensors passed with the set have their heads in this order.
  std::vector<int64_t> heads;

  static HeadSet Consecutive(int64_t block, int64_t first, int64_t count);

  int64_t size() const { return std::ssize(heads); }
  // `by_head` is indexed by all of the block's heads, and Take returns the entries of this set's
  // heads. The returned tensor is a view if those heads are consecutive.
  at::Tensor Take(const at::Tensor& by_head) const;
  std::vector<int64_t> Take(const std::vector<int64_t>& by_head) const;
};

// Returns left @ right, where both are [batch, heads, rows, columns]. Unlike at::matmul, it does
// not copy an operand that is a transposed view of [batch, rows, heads, columns]. `left` may have
// fewer heads, as in grouped-query attention. Consecutive heads of `right` then share a left head.
at::Tensor HeadMatmul(const at::Tensor& left, const at::Tensor& right);

}  // namespace dsv::sparsity
