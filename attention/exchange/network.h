// A context-parallel group with its nodes, and what this rank has sent to the others in it.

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

struct Traffic {
  int64_t bytes = 0;
  int64_t bytes_between_nodes = 0;  // A part of those.
};

class Network {
 public:
  // Every rank calls it alike. `nodes` has a label for each rank; if it is empty, ranks with one
  // host name share a node.
  Network(ProcessGroup group, at::Device device, std::span<const int> nodes = {});

  const ProcessGroup& group() const { return group_; }
  at::Device device() const { return device_; }
  const layout::NodeMap& nodes() const { return nodes_; }
  TransferQueue& transfers() { return transfers_; }

  // Returns once `received` may be read. Counts are rows for each rank.
  void AllToAll(const at::Tensor& received, const at::Tensor& sent,
                std::vector<int64_t> receive_counts, std::vector<int64_t> send_counts);

  // Since the last call. No transfer may be under way.
  Traffic TakeTraffic();

 private:
  ProcessGroup group_;
  at::Device device_;
  layout::NodeMap nodes_;
  Traffic traffic_;
  TransferQueue transfers_;  // Last, since its transfers use the rest.
};

}  // namespace dsv::attention
