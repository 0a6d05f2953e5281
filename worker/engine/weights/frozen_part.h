#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/engine/offloaded.h"

namespace dsv::trainer {

// Flat weights that never change. Between uses they may be in FP8, on the host, or both.
class FrozenPart {
 public:
  // `values` is on the device, in the type that it is used in.
  FrozenPart(const at::Tensor& values, bool fp8, bool on_host);

  // Starts bringing them to the device. Take must follow.
  void Prefetch();
  // On the device, in the type that they are used in.
  at::Tensor Take();

 private:
  std::vector<at::Tensor> stored_;  // The values, and for FP8 their scales.
  std::optional<Offloaded> on_host_;
};

}  // namespace dsv::trainer
