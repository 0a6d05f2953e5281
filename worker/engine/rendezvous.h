// Brings a job's ranks together into process groups.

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

// Its groups outlive it. Their CPU tensors go through Gloo and their GPU tensors through NCCL, on
// its own stream, so a GPU job can agree on host values without waiting for its device.
class Rendezvous {
 public:
  // Returns once every rank has joined.
  explicit Rendezvous(RendezvousOptions options);
  ~Rendezvous();

  const attention::ProcessGroup& all() const { return all_; }

  // The ranks that pass the same `color`, in their order, with a communicator of their own even if
  // they are all of them. Every rank must call it.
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
