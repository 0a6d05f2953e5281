// Collectives between a job's ranks, over c10d.

#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace dsv::attention {

// How a rank finds the others.
struct Rendezvous {
  int rank = 0;
  int ranks = 1;
  // Where rank 0 serves the store.
  std::string store_host = "127.0.0.1";
  int store_port = 0;
  // For rank 0: a socket that already listens on that port, which the store takes over.
  std::optional<int> store_fd;
  // The address on which peers reach this rank.
  std::string address = "127.0.0.1";
  at::Device device = at::kCPU;
  // For joining, and for each collective.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// A collective under way. Its tensors must be left alone until Wait, which blocks the thread for
// CPU tensors and only the current stream for GPU tensors.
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

// A handle on some ranks; copies share it. CPU tensors go through Gloo and GPU tensors through
// NCCL, on its own stream, so a GPU job can agree on host values without waiting for its device.
//
// Every member makes the same calls in the same order, with contiguous tensors. A lost peer or a
// timeout throws c10::DistError.
class ProcessGroup {
 public:
  // A group of one, which needs no network.
  ProcessGroup() = default;

  // Returns once every rank has joined.
  static ProcessGroup Join(const Rendezvous& rendezvous);

  // The members that pass the same `color`, in their present order. For context-parallel groups of
  // n ranks pass rank() / n; for the ranks that hold the same tokens of other clips, rank() % n.
  ProcessGroup Split(int color) const;

  int rank() const { return rank_; }
  int size() const { return size_; }

  [[nodiscard]] Pending AllReduce(const at::Tensor& tensor,
                                  Reduction reduction = Reduction::kSum) const;
  [[nodiscard]] Pending Broadcast(const at::Tensor& tensor, int root) const;
  // `whole` has size() times the elements of `part`.
  [[nodiscard]] Pending AllGather(const at::Tensor& whole, const at::Tensor& part) const;
  // Sums `whole` over the members, and leaves each its part.
  [[nodiscard]] Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) const;
  // Counts are rows (the first dimension) for each member, and may be zero.
  [[nodiscard]] Pending AllToAll(const at::Tensor& received, const at::Tensor& sent,
                                 std::vector<int64_t> receive_counts,
                                 std::vector<int64_t> send_counts) const;

  // The root's `bytes`, on every member.
  std::string BroadcastBytes(const std::string& bytes, int root) const;
  // Waits for the members' threads, not for their devices.
  void Barrier() const;

 private:
  struct Backends;

  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<Backends> backends_;  // Null in a group of one.
};

}  // namespace dsv::attention
