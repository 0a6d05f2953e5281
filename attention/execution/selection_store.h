// A selection is a bit mask of the keys that each group of queries attends to. This file stores
// each block's selections until the backward pass. They are the only saved tensors that grow with
// the square of the number of tokens.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace dsv::attention {

// Keeps selections on their device up to a limit, and moves the rest to host memory. The copies are
// asynchronous, unless the limit on pinned memory has been reached too.
class SelectionStore {
 public:
  // A selection on the device or on the host. It stops counting against the limits when its last
  // copy is destroyed.
  using Entry = std::shared_ptr<const at::Tensor>;

  // The host can neither swap nor reclaim pinned memory, so at most this multiple of the device's
  // limit is pinned.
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
