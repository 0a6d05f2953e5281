// Tensors that wait in host memory until they are needed: saved activations, frozen weights.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <optional>
#include <vector>

namespace dsv::trainer {

// Copies run beside the computing stream, and the host never waits. Call the methods in order, from
// that stream; each of the pairs is best a block's work apart.
class Offloaded {
 public:
  // Starts copying out. The tensors are on one device.
  explicit Offloaded(std::vector<at::Tensor> tensors);
  // Lets go of the device's memory.
  void Release();

  // Starts copying back, if Release was called. The host keeps its copy, so these two may be
  // repeated.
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
