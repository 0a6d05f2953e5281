// A Network holds the ranks of a context-parallel group, which split one sequence's tokens between
// them, and knows which node (machine) each is on. It also counts the bytes that this rank sends to
// the others.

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

// Takes a short CPU vector from every member of `group`, and returns them all as [members, values].
// `device` is as for ProcessGroup::SumOnHost.
at::Tensor GatherOnHost(const ProcessGroup& group, at::Device device, const at::Tensor& own);

struct Traffic {
  int64_t bytes = 0;
  int64_t bytes_between_nodes = 0;  // The part of `bytes` that went to other nodes.
};

class Network {
 public:
  // Every rank must construct it with the same `nodes`: one label for each rank, equal for ranks on
  // the same node. If `nodes` is empty, ranks with the same host name share a node.
  Network(ProcessGroup group, at::Device device, std::span<const int> nodes = {});

  const ProcessGroup& group() const { return group_; }
  at::Device device() const { return device_; }
  const layout::NodeMap& nodes() const { return nodes_; }
  TransferQueue& transfers() { return transfers_; }

  // Returns once `received` may be read. The counts are the numbers of rows (along the first
  // dimension) to receive from and send to each rank.
  void AllToAll(const at::Tensor& received, const at::Tensor& sent,
                std::vector<int64_t> receive_counts, std::vector<int64_t> send_counts);

  // Returns the bytes sent since the last call. No transfer may be under way.
  Traffic TakeTraffic();

 private:
  ProcessGroup group_;
  at::Device device_;
  layout::NodeMap nodes_;
  Traffic traffic_;
  // This is declared last, because its transfers use the members above.
  TransferQueue transfers_;
};

}  // namespace dsv::attention
