#include "worker/engine/offloaded.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace dsv::trainer {
namespace {

// With the same strides, so that a copy is one transfer.
std::vector<at::Tensor> EmptyLike(const std::vector<at::Tensor>& tensors, at::Device device) {
  std::vector<at::Tensor> copies;
  copies.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    const bool pinned = device.is_cpu() && !tensor.is_cpu();
    copies.push_back(at::empty_like(tensor, tensor.options().device(device).pinned_memory(pinned)));
  }
  return copies;
}

}  // namespace

Offloaded::Offloaded(std::vector<at::Tensor> tensors)
    : device_(tensors.front().device()),
      on_device_(std::move(tensors)),
      on_host_(EmptyLike(on_device_, at::kCPU)) {
  StartCopy(on_host_, on_device_);
}

void Offloaded::Release() {
  AwaitCopy();
  on_device_.clear();
}

void Offloaded::Prefetch() {
  if (!on_device_.empty()) return;
  on_device_ = EmptyLike(on_host_, device_);
  StartCopy(on_device_, on_host_);
}

std::vector<at::Tensor> Offloaded::Take() {
  Prefetch();
  AwaitCopy();
  on_host_.clear();
  return std::exchange(on_device_, {});
}

void Offloaded::StartCopy(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from) {
  const auto copy = [&] {
    for (size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i], /*non_blocking=*/true);
  };
  if (device_.is_cpu()) return copy();

  const c10::impl::VirtualGuardImpl streams(device_.type());
  // From another pool than NCCL's stream, which the copies must not hold up.
  const c10::Stream beside = streams.getStreamFromGlobalPool(device_, /*isHighPriority=*/false);
  c10::Event ready(device_.type());
  ready.record(streams.getStream(device_));
  ready.block(beside);
  const c10::StreamGuard guard(beside);
  copy();
  copied_.emplace(device_.type()).record(beside);
}

void Offloaded::AwaitCopy() {
  if (!copied_) return;
  copied_->block(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  copied_.reset();
}

}  // namespace dsv::trainer
