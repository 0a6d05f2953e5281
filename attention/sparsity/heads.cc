#include "attention/sparsity/heads.h"

#include <ATen/ATen.h>

#include <numeric>

namespace dsv::sparsity {

HeadSet HeadSet::Consecutive(int64_t block, int64_t first, int64_t count) {
  HeadSet set{.block = block, .heads = std::vector<int64_t>(count)};
  std::iota(set.heads.begin(), set.heads.end(), first);
  return set;
}

at::Tensor HeadSet::Take(const at::Tensor& by_head) const {
  if (size() == by_head.size(0)) return by_head;
  if (heads.back() - heads.front() + 1 == size()) return by_head.narrow(0, heads.front(), size());
  std::vector<at::Tensor> taken;
  taken.reserve(heads.size());
  for (const int64_t head : heads) taken.push_back(by_head[head]);
  return at::stack(taken);
}

std::vector<int64_t> HeadSet::Take(const std::vector<int64_t>& by_head) const {
  std::vector<int64_t> taken;
  taken.reserve(heads.size());
  for (const int64_t head : heads) taken.push_back(by_head.at(head));
  return taken;
}

at::Tensor HeadMatmul(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor product =
      at::empty({left.size(0), right.size(1), left.size(2), right.size(3)}, left.options());
  const int64_t sharing = right.size(1) / left.size(1);
  for (int64_t clip = 0; clip < left.size(0); ++clip) {
    if (sharing == 1) {
      at::Tensor part = product[clip];
      at::bmm_out(part, left[clip], right[clip]);
      continue;
    }
    for (int64_t head = 0; head < left.size(1); ++head) {
      at::Tensor part = product[clip].narrow(0, head * sharing, sharing);
      at::bmm_out(part, left[clip][head].expand({sharing, -1, -1}),
                  right[clip].narrow(0, head * sharing, sharing));
    }
  }
  return product;
}

}  // namespace dsv::sparsity
