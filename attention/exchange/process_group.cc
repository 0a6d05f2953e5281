#include "attention/exchange/process_group.h"

#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "attention/exchange/backends.h"

namespace dsv::attention {
namespace {

Pending Track(c10::intrusive_ptr<c10d::Work> work) {
  return Pending([work = std::move(work)] { TranslateGlooErrors([&] { return work->wait(); }); });
}

Pending CopyAlone(const at::Tensor& to, const at::Tensor& from) {
  to.detach().view(-1).copy_(from.detach().view(-1));
  return {};
}

c10d::ReduceOp ToReduceOp(Reduction reduction) {
  if (reduction == Reduction::kSum) return c10d::ReduceOp::SUM;
  return reduction == Reduction::kMax ? c10d::ReduceOp::MAX : c10d::ReduceOp::MIN;
}

std::shared_ptr<const Backends> BackendsOf(c10d::ProcessGroup& group) {
  auto backends = std::make_shared<Backends>();
  for (const c10::Device& device : group.getDeviceTypes()) {
    if (device.is_cpu()) backends->cpu = group.getBackend(at::kCPU);
    if (device.is_cuda()) backends->gpu = group.getBackend(at::kCUDA);
  }
  TORCH_CHECK_VALUE(backends->cpu || backends->gpu,
                    "the process group has no backend for the CPU or for CUDA");
  return backends;
}

c10d::Backend& BackendFor(const Backends& backends, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "a collective got a tensor with strides ", tensor.strides(),
              "; it must be contiguous");
  const auto& backend = tensor.is_cpu() ? backends.cpu : backends.gpu;
  TORCH_CHECK(backend, "a collective got a tensor on ", tensor.device(),
              ", for which the process group has no backend");
  return *backend;
}

// An all-to-all that posts its receives first. In Gloo's own all-to-all, a rank sends its data
// before it tells the peer that it is ready to receive. The ready message then queues behind the
// data, so the link carries data in only one direction at a time.
Pending ReceiveThenSend(c10d::Backend& backend, const at::Tensor& received, const at::Tensor& sent,
                        at::IntArrayRef receive_counts, at::IntArrayRef send_counts) {
  constexpr int kTag = 0x445356;  // A message tag that the user's code is unlikely to use.
  TORCH_CHECK(received.is_contiguous(), "an all-to-all must receive into a contiguous tensor");
  const std::vector<at::Tensor> from = received.split_with_sizes(receive_counts);
  const std::vector<at::Tensor> to = sent.split_with_sizes(send_counts);
  const int rank = backend.getRank();
  const int ranks = backend.getSize();
  std::vector<Pending> transfers;
  for (const bool sends : {false, true}) {
    for (int distance = 1; distance < ranks; ++distance) {
      const int peer = (rank + distance) % ranks;
      std::vector<at::Tensor> part = {(sends ? to : from)[peer]};
      if (part[0].numel() == 0) continue;
      transfers.push_back(Track(TranslateGlooErrors([&] {
        return sends ? backend.send(part, peer, kTag) : backend.recv(part, peer, kTag);
      })));
    }
  }
  from[rank].copy_(to[rank]);
  return Pending([transfers = std::move(transfers)]() mutable {
    for (Pending& transfer : transfers) transfer.Wait();
  });
}

}  // namespace

ProcessGroup::ProcessGroup(c10d::ProcessGroup& group) : ProcessGroup(BackendsOf(group)) {}

ProcessGroup::ProcessGroup(std::shared_ptr<const Backends> backends) {
  const c10d::Backend& any = backends->cpu ? *backends->cpu : *backends->gpu;
  rank_ = any.getRank();
  size_ = any.getSize();
  if (size_ > 1) backends_ = std::move(backends);
}

Pending ProcessGroup::AllReduce(const at::Tensor& tensor, Reduction reduction) const {
  if (!backends_) return {};
  std::vector<at::Tensor> tensors = {tensor.detach()};
  return Track(
      BackendFor(*backends_, tensor).allreduce(tensors, {.reduceOp = ToReduceOp(reduction)}));
}

Pending ProcessGroup::Broadcast(const at::Tensor& tensor, int root) const {
  if (!backends_) return {};
  std::vector<at::Tensor> tensors = {tensor.detach()};
  return Track(BackendFor(*backends_, tensor).broadcast(tensors, {.rootRank = root}));
}

Pending ProcessGroup::AllGather(const at::Tensor& whole, const at::Tensor& part) const {
  if (!backends_) return CopyAlone(whole, part);
  at::Tensor output = whole.detach().view(-1);
  at::Tensor input = part.detach().view(-1);
  return Track(BackendFor(*backends_, whole)._allgather_base(output, input));
}

Pending ProcessGroup::ReduceScatter(const at::Tensor& part, const at::Tensor& whole) const {
  if (!backends_) return CopyAlone(part, whole);
  at::Tensor output = part.detach().view(-1);
  at::Tensor input = whole.detach().view(-1);
  return Track(BackendFor(*backends_, whole)._reduce_scatter_base(output, input));
}

Pending ProcessGroup::AllToAll(const at::Tensor& received, const at::Tensor& sent,
                               std::vector<int64_t> receive_counts,
                               std::vector<int64_t> send_counts) const {
  if (!backends_) return CopyAlone(received, sent);
  at::Tensor output = received.detach();
  at::Tensor input = sent.detach();
  c10d::Backend& backend = BackendFor(*backends_, sent);
  if (sent.is_cpu()) return ReceiveThenSend(backend, output, input, receive_counts, send_counts);
  // c10d may std::move the count vectors, which is why this function takes them by value.
  return Track(backend.alltoall_base(output, input, receive_counts, send_counts));
}

void ProcessGroup::SumOnHost(const at::Tensor& values, at::Device device) const {
  if (!backends_) return;
  const at::Tensor staged = backends_->cpu ? values : values.to(device);
  AllReduce(staged).Wait();
  values.copy_(staged);
}

std::string ProcessGroup::BroadcastBytes(const std::string& bytes, int root) const {
  const at::Tensor size = at::tensor({static_cast<int64_t>(bytes.size())});
  Broadcast(size, root).Wait();
  std::string result = bytes;
  result.resize(size.item<int64_t>());
  if (!result.empty()) {
    // Broadcast a copy, since a failed Gloo call may use its tensor even after `result` is freed.
    const at::Tensor view = at::from_blob(result.data(), {std::ssize(result)}, at::kByte);
    const at::Tensor buffer = view.clone();
    Broadcast(buffer, root).Wait();
    view.copy_(buffer);
  }
  return result;
}

void ProcessGroup::Barrier() const { AllReduce(at::zeros({1})).Wait(); }

}  // namespace dsv::attention
