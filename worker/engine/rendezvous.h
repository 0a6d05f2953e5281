// Connects a job's ranks (training processes) to each other, and creates their process groups.

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "attention/exchange/process_group.h"

namespace dsv::trainer {

struct RendezvousOptions {
  int rank = 0;
  int ranks = 1;
  // The address of the c10d::TCPStore, a key-value server on rank 0 through which ranks connect.
  std::string store_host = "127.0.0.1";
  int store_port = 0;
  // Rank 0 may pass a socket that already listens on `store_port`. The TCPStore takes ownership.
  std::optional<int> store_fd;
  // The network address at which the other ranks reach this rank.
  std::string address = "127.0.0.1";
  at::Device device = at::kCPU;
  // The time limit for connecting to the other ranks, and for each collective.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// Creates process groups, which remain usable after the Rendezvous is destroyed. A group uses Gloo
// for CPU tensors and NCCL for GPU tensors, so exchanging CPU values never waits for a GPU.
class Rendezvous {
 public:
  // Blocks until every rank has connected.
  explicit Rendezvous(RendezvousOptions options);
  ~Rendezvous();

  const attention::ProcessGroup& all() const { return all_; }

  // Returns a process group of the ranks that pass the same `color`, in rank order. The group gets
  // a new communicator, even if the group includes every rank. Every rank must call Split.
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
