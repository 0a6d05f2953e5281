#include "worker/engine/weights/frozen_part.h"

#include <ATen/ATen.h>

#include <utility>

#include "models/presets.h"

namespace dsv::trainer {
namespace {

constexpr double kLargestFp8 = 448;
constexpr double kLeastScale = 1e-30;

// Returns `values` in FP8, and their scale factors. The factors are powers of two, so scaling adds
// no rounding error.
std::vector<at::Tensor> ToFp8(const at::Tensor& values) {
  const at::Tensor rows = values.view({-1, kFp8WeightsPerScale});
  const at::Tensor largest = rows.abs().amax(1, /*keepdim=*/true).to(at::kDouble);
  const at::Tensor scales =
      (largest / kLargestFp8).clamp_min(kLeastScale).log2().ceil().exp2().to(values.dtype());
  return {(rows / scales).to(at::kFloat8_e4m3fn), scales};
}

}  // namespace

FrozenPart::FrozenPart(const at::Tensor& values, bool fp8, bool on_host)
    : stored_(fp8 ? ToFp8(values) : std::vector{values}) {
  if (on_host) on_host_.emplace(std::exchange(stored_, {})).Release();
}

void FrozenPart::Prefetch() {
  if (on_host_) on_host_->Prefetch();
}

at::Tensor FrozenPart::Take() {
  const std::vector<at::Tensor> stored = on_host_ ? on_host_->Take() : stored_;
  if (stored.size() == 1) return stored[0];
  return stored[0].to(stored[1].dtype()).mul_(stored[1]).flatten();
}

}  // namespace dsv::trainer
