// Keeps tensors, such as saved activations or frozen weights, in host memory until they are needed.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <optional>
#include <vector>

namespace dsv::trainer {

// Copies between the GPU and the host run on a separate CUDA stream, and the CPU never waits for
// them. Call Release, Prefetch and Take in that order, with the model's compute stream as the
// current stream. To overlap copying with computation, run about one transformer block between the
// constructor and Release, and another block between Prefetch and Take.
class Offloaded {
 public:
  // Starts copying the tensors to the host. They must all be on one device.
  explicit Offloaded(std::vector<at::Tensor> tensors);
  // Frees the tensors' device memory, leaving only the copy on the host.
  void Release();

  // Prefetch starts copying the tensors back to the device, unless they are still there. Take
  // returns the device tensors. The host copy remains, so both methods may be called again later.
  void Prefetch();
  std::vector<at::Tensor> Take();

 private:
  struct Form {
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    at::ScalarType dtype;
  };

  void StartCopy(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from);
  void AwaitCopy();

  at::Device device_;
  std::vector<Form> forms_;
  std::vector<at::Tensor> on_device_;
  std::vector<at::Tensor> on_host_;
  std::optional<c10::Event> copied_;
};

}  // namespace dsv::trainer
