// Where selections wait for the backward pass. They alone grow with the square of the token count.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace dsv::attention {

// Keeps selections on their device up to a limit, and the rest on the host. Nothing waits for the
// device, except to copy those that are beyond the limit on pinned memory too.
class SelectionStore {
 public:
  // A selection on the device or the host. It gives its room back when its last copy goes.
  using Entry = std::shared_ptr<const at::Tensor>;

  // The host can neither swap nor reclaim pinned memory, so only this many times the device's limit
  // is pinned.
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
