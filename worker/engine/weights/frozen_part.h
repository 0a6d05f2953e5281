#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "worker/engine/offloaded.h"

namespace dsv::trainer {

// A flat buffer of frozen weights, optionally stored in FP8, in host memory, or both.
class FrozenPart {
 public:
  // `values` must be on the device, in the dtype that the model computes in.
  FrozenPart(const at::Tensor& values, bool fp8, bool on_host);

  // Starts copying the weights to the device if they are in host memory. Call Take afterwards.
  void Prefetch();
  // Returns the weights on the device, in the dtype that the model computes in.
  at::Tensor Take();

 private:
  std::vector<at::Tensor> stored_;  // The weights, then (for FP8 only) their scale factors.
  std::optional<Offloaded> on_host_;
};

}  // namespace dsv::trainer
