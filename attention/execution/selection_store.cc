#include "attention/execution/selection_store.h"

#include <ATen/ATen.h>

#include <bit>

namespace dsv::attention {
namespace {

SelectionStore::Entry Counted(const at::Tensor& selection, int64_t bytes,
                              const std::shared_ptr<int64_t>& held) {
  *held += bytes;
  return {new at::Tensor(selection), [held, bytes](const at::Tensor* tensor) {
            *held -= bytes;
            delete tensor;
          }};
}

}  // namespace

SelectionStore::Entry SelectionStore::Keep(const at::Tensor& selection) {
  const auto bytes = static_cast<int64_t>(selection.nbytes());
  if (bytes <= limit_ - *on_device_) return Counted(selection, bytes, on_device_);
  // PyTorch's allocator for pinned memory rounds sizes up to powers of two.
  const auto rounded = static_cast<int64_t>(std::bit_ceil(selection.nbytes()));
  const bool pins = (*pinned_ + rounded) / kPinnedFactor <= limit_;
  const at::Tensor host = at::empty(
      selection.sizes(), at::dtype(selection.dtype()).pinned_memory(pins && !selection.is_cpu()));
  return Counted(host.copy_(selection, /*non_blocking=*/pins), pins ? rounded : 0, pinned_);
}

at::Tensor SelectionStore::Restore(const Entry& entry, at::Device device) {
  // This copy waits for Keep's copy to the host, because both use the same CUDA stream.
  return entry->to(entry->options().device(device), /*non_blocking=*/true);
}

}  // namespace dsv::attention
