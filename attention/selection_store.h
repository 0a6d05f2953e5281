// Where selections wait for the backward pass. They alone grow with the square of the token count.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace dsv::attention {

// Keeps selections on their device up to a limit, and the rest in pinned host memory. Nothing waits
// for the device.
class SelectionStore {
 public:
  // A selection on the device or the host. It gives its room back when its last copy goes.
  using Entry = std::shared_ptr<const at::Tensor>;

  explicit SelectionStore(int64_t device_bytes) : limit_(device_bytes) {}

  Entry Keep(const at::Tensor& selection);
  static at::Tensor Restore(const Entry& entry, at::Device device);

  int64_t device_bytes_held() const { return *held_; }

 private:
  int64_t limit_;
  std::shared_ptr<int64_t> held_ = std::make_shared<int64_t>(0);
};

}  // namespace dsv::attention
