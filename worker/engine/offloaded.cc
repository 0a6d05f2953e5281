#include "worker/engine/offloaded.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace dsv::trainer {
namespace {

// Tensors are stored on the host in chunks of at most this size. The pinned-memory allocator rounds
// sizes up to a power of two, so one allocation per tensor could be almost half wasted.
constexpr int64_t kPieceBytes = 32 << 20;

// Cuts `tensors` into flat views of at most kPieceBytes. Each tensor must have no gaps in memory.
std::vector<at::Tensor> Pieces(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor flat = tensor.as_strided({tensor.numel()}, {1});
    for (at::Tensor& piece : flat.split(kPieceBytes / tensor.element_size())) {
      pieces.push_back(std::move(piece));
    }
  }
  return pieces;
}

}  // namespace

Offloaded::Offloaded(std::vector<at::Tensor> tensors)
    : device_(tensors.front().device()), on_device_(std::move(tensors)) {
  for (at::Tensor& tensor : on_device_) {
    if (!tensor.is_non_overlapping_and_dense()) tensor = tensor.contiguous();
    forms_.push_back({tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()});
  }
  const std::vector<at::Tensor> pieces = Pieces(on_device_);
  for (const at::Tensor& piece : pieces) {
    on_host_.push_back(
        at::empty(piece.sizes(), at::dtype(piece.dtype()).pinned_memory(!device_.is_cpu())));
  }
  StartCopy(on_host_, pieces);
}

void Offloaded::Release() {
  AwaitCopy();
  on_device_.clear();
}

void Offloaded::Prefetch() {
  if (!on_device_.empty()) return;
  for (const auto& [sizes, strides, dtype] : forms_) {
    on_device_.push_back(at::empty_strided(sizes, strides, at::device(device_).dtype(dtype)));
  }
  StartCopy(Pieces(on_device_), on_host_);
}

std::vector<at::Tensor> Offloaded::Take() {
  Prefetch();
  AwaitCopy();
  return std::exchange(on_device_, {});
}

void Offloaded::StartCopy(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from) {
  const auto copy = [&] {
    for (size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i], /*non_blocking=*/true);
  };
  if (device_.is_cpu()) return copy();

  const c10::impl::VirtualGuardImpl streams(device_.type());
  // NCCL uses high-priority streams, so a low-priority stream is never shared with NCCL. On a
  // shared stream, the copies would delay NCCL's collectives.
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
