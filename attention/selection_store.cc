#include "attention/selection_store.h"

#include <ATen/ATen.h>

namespace dsv::attention {

SelectionStore::Entry SelectionStore::Keep(const at::Tensor& selection) {
  const auto bytes = static_cast<int64_t>(selection.nbytes());
  if (bytes > limit_ - *held_) {
    at::Tensor host = at::empty(
        selection.sizes(), selection.options().device(at::kCPU).pinned_memory(!selection.is_cpu()));
    return std::make_shared<at::Tensor>(host.copy_(selection, /*non_blocking=*/true));
  }
  *held_ += bytes;
  return {new at::Tensor(selection), [held = held_, bytes](const at::Tensor* tensor) {
            *held -= bytes;
            delete tensor;
          }};
}

at::Tensor SelectionStore::Restore(const Entry& entry, at::Device device) {
  // The copy back follows the copy out on the same stream.
  return entry->to(entry->options().device(device), /*non_blocking=*/true);
}

}  // namespace dsv::attention
