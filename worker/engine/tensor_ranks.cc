#include "worker/engine/tensor_ranks.h"

#include <ATen/ATen.h>

#include <vector>

namespace dsv::trainer {
namespace {

// Stacked cuts a tensor into equal parts along `axis` and stacks the parts in a new first axis.
// Joined is the inverse. Neither copies contiguous data if all axes before `axis` have size 1.
at::Tensor Stacked(const at::Tensor& x, int64_t axis, int64_t parts) {
  return x.unflatten(axis, {parts, x.size(axis) / parts}).movedim(axis, 0).contiguous();
}

at::Tensor Joined(const at::Tensor& parts, int64_t axis) {
  return parts.movedim(0, axis).flatten(axis, axis + 1);
}

}  // namespace

at::Tensor TensorRanks::AllGather(const at::Tensor& x, int64_t axis) const {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.insert(sizes.begin(), size());
  const at::Tensor parts = at::empty(sizes, x.options());
  const at::Tensor sent = x.contiguous();
  if (x.numel() > 0) ranks_.AllGather(parts, sent).Wait();
  return Joined(parts, axis);
}

at::Tensor TensorRanks::ReduceScatter(const at::Tensor& x, int64_t axis) const {
  const at::Tensor parts = Stacked(x, axis, size());
  at::Tensor sum = at::empty(parts.sizes().slice(1), x.options());
  if (x.numel() > 0) ranks_.ReduceScatter(sum, parts).Wait();
  return sum;
}

at::Tensor TensorRanks::AllToAll(const at::Tensor& x, int64_t cut, int64_t join) const {
  const at::Tensor sent = Stacked(x, cut, size());
  const at::Tensor received = at::empty(sent.sizes(), x.options());
  const std::vector<int64_t> one_each(size(), 1);
  if (x.numel() > 0) ranks_.AllToAll(received, sent, one_each, one_each).Wait();
  return Joined(received, join);
}

}  // namespace dsv::trainer
