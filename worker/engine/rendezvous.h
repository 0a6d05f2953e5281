// Connects a job's ranks (training processes) to each other, and creates their process groups.

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "attention/exchange/process_group.h"

namespace dsv::trainer {

// How a rank finds the others.
struct RendezvousOptions {
  int rank = 0;
  int ranks = 1;
  // The address of the c10d TCPStore that rank 0 serves.
  std::string store_host = "127.0.0.1";
  int store_port = 0;
  // Rank 0 may pass a socket that is already listening on `store_port`. The TCPStore then owns it.
  std::optional<int> store_fd;
  // The address on which peers reach this rank.
  std::string address = "127.0.0.1";
  at::Device device = at::kCPU;
  // The time limit for joining, and for each collective.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// The process groups remain usable after the Rendezvous is destroyed. They use Gloo for CPU tensors
// and NCCL for GPU tensors, so ranks can exchange CPU values without waiting for their GPUs.
class Rendezvous {
 public:
  // Returns once every rank has joined.
  explicit Rendezvous(RendezvousOptions options);
  ~Rendezvous();

  const attention::ProcessGroup& all() const { return all_; }

  // Returns the group of the ranks that pass the same `color`, in rank order. The group gets its
  // own communicator, even if it includes every rank. Every rank must call this.
  attention::ProcessGroup Split(int color);

 private:
  struct Store;

  attention::ProcessGroup Connect(const std::string& name, int rank, int ranks) const;

  RendezvousOptions options_;
  std::unique_ptr<Store> store_;
  attention::ProcessGroup all_;
  int splits_ = 0;
};

}  // namespace dsv::trainer
