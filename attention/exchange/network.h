// A Network holds a context-parallel group (the ranks that split one sequence's tokens) and each
// rank's node (machine). A Network also counts the bytes that this rank sends to the other ranks.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "attention/exchange/process_group.h"
#include "attention/exchange/transfer_queue.h"
#include "attention/layout/node_map.h"

namespace dsv::attention {

std::string HostName();

// Takes a short CPU vector from every member of `group`, and returns the vectors as [members,
// values]. If the group has no CPU backend, the data goes through `device`.
at::Tensor GatherOnHost(const ProcessGroup& group, at::Device device, const at::Tensor& own);

struct Traffic {
  int64_t bytes = 0;
  int64_t bytes_between_nodes = 0;  // The part of `bytes` that went to other nodes.
};

class Network {
 public:
  // Every rank must pass the same `nodes`, which has each rank's node number. If `nodes` is empty,
  // ranks with the same host name are taken to be on the same node.
  Network(ProcessGroup group, at::Device device, std::span<const int> nodes = {});

  const ProcessGroup& group() const { return group_; }
  at::Device device() const { return device_; }
  const layout::NodeMap& nodes() const { return nodes_; }
  TransferQueue& transfers() { return transfers_; }

  // Runs an all-to-all, and returns once `received` may be read. The counts are the numbers of rows
  // (along the first dimension) to receive from and send to each rank.
  void AllToAll(const at::Tensor& received, const at::Tensor& sent,
                std::vector<int64_t> receive_counts, std::vector<int64_t> send_counts);

  // Returns the bytes sent since the last call. Call this only while no transfer is running.
  Traffic TakeTraffic();

 private:
  ProcessGroup group_;
  at::Device device_;
  layout::NodeMap nodes_;
  Traffic traffic_;
  // This is last so that it is destroyed first, because queued transfers use the members above.
  TransferQueue transfers_;
};

}  // namespace dsv::attention
