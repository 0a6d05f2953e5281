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
  // Returns the entries of `by_head` for this set's heads. `by_head` has an entry for every head of
  // the block. A tensor result is a view if the set's heads are consecutive.
  at::Tensor Take(const at::Tensor& by_head) const;
  std::vector<int64_t> Take(const std::vector<int64_t>& by_head) const;
};

// Returns left @ right, where both are [batch, heads, rows, columns]. Unlike at::matmul, HeadMatmul
// does not copy an operand that is a transposed view of [batch, rows, heads, columns]. `left` may
// have fewer heads (grouped-query attention), each shared by consecutive heads of `right`.
at::Tensor HeadMatmul(const at::Tensor& left, const at::Tensor& right);

}  // namespace dsv::sparsity
