// A selection is a bit mask of the keys that each group of queries attends to. This file stores
// each transformer block's selections until the backward pass. Selections may move to host memory,
// because they are the only saved tensors that grow with the square of the number of tokens.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace dsv::attention {

// Keeps up to `device_bytes` of selections on the device, and moves further selections to host
// memory. The copy is asynchronous while pinned memory is available (see kPinnedFactor).
class SelectionStore {
 public:
  // A selection on the device or on the host. The selection's bytes count against the store's
  // limits until the last copy of this pointer is destroyed.
  using Entry = std::shared_ptr<const at::Tensor>;

  // The store pins at most kPinnedFactor * `device_bytes` bytes of host memory, because the
  // operating system can neither swap out nor reclaim pinned memory.
  static constexpr int64_t kPinnedFactor = 4;

  explicit SelectionStore(int64_t device_bytes) : limit_(device_bytes) {}

  Entry Keep(const at::Tensor& selection);
  static at::Tensor Restore(const Entry& entry, at::Device device);

  int64_t device_bytes_held() const { return *on_device_; }
  int64_t pinned_bytes_held() const { return *pinned_; }

 private:
  int64_t limit_;
  std::shared_ptr<int64_t> on_device_ = std::make_shared<int64_t>(0);
  std::shared_ptr<int64_t> pinned_ = std::make_shared<int64_t>(0);
};

}  // namespace dsv::attention
