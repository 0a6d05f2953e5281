// Runs collectives between ranks through c10d, the C++ library behind torch.distributed.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace dsv::attention {

// A running collective, whose tensors must not be used until Wait returns. For CPU tensors Wait
// blocks the calling thread; for GPU tensors it only makes the current CUDA stream wait.
class Pending {
 public:
  Pending() = default;
  explicit Pending(std::function<void()> wait) : wait_(std::move(wait)) {}

  void Wait() {
    if (auto wait = std::exchange(wait_, nullptr)) wait();
  }

 private:
  std::function<void()> wait_;
};

enum class Reduction { kSum, kMax, kMin };

struct Backends;

// A group of ranks that run collectives together. Copies refer to the same group.
//
// Every member makes the same calls in the same order, with contiguous tensors. A lost peer or a
// timeout throws c10::DistError.
class ProcessGroup {
 public:
  // Makes a group of one rank, which needs no network.
  ProcessGroup() = default;
  // Wraps any process group of torch.distributed.
  explicit ProcessGroup(c10d::ProcessGroup& group);
  explicit ProcessGroup(std::shared_ptr<const Backends> backends);

  int rank() const { return rank_; }
  int size() const { return size_; }

  [[nodiscard]] Pending AllReduce(const at::Tensor& tensor,
                                  Reduction reduction = Reduction::kSum) const;
  [[nodiscard]] Pending Broadcast(const at::Tensor& tensor, int root) const;
  // `whole` must have size() times as many elements as `part`.
  [[nodiscard]] Pending AllGather(const at::Tensor& whole, const at::Tensor& part) const;
  // Sums `whole` over the members, and writes this member's slice of the sum to `part`.
  [[nodiscard]] Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) const;
  // The counts are the numbers of rows (along the first dimension) to receive from and send to each
  // member. A count may be zero.
  [[nodiscard]] Pending AllToAll(const at::Tensor& received, const at::Tensor& sent,
                                 std::vector<int64_t> receive_counts,
                                 std::vector<int64_t> send_counts) const;

  // Sums a small CPU tensor over the members, in place. If the group has no CPU backend, the tensor
  // goes through `device`, and the call waits for that device.
  void SumOnHost(const at::Tensor& values, at::Device device) const;
  // Returns the `bytes` of member `root` on every member.
  std::string BroadcastBytes(const std::string& bytes, int root) const;
  // Returns once every member has called Barrier. Queued GPU work may still be running.
  void Barrier() const;

 private:
  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<const Backends> backends_;  // Null in a group of one.
};

}  // namespace dsv::attention
