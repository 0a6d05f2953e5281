#include "attention/exchange/network.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

namespace dsv::attention {
namespace {

std::vector<int> NodesByHostName(const ProcessGroup& group, at::Device device) {
  const auto own = static_cast<int64_t>(std::hash<std::string>()(HostName()));
  const at::Tensor hashes = GatherOnHost(group, device, at::tensor(own));
  const std::span hosts(hashes.const_data_ptr<int64_t>(), group.size());
  std::vector<int> labels;
  for (const int64_t host : hosts) {
    labels.push_back(static_cast<int>(std::ranges::find(hosts, host) - hosts.begin()));
  }
  return labels;
}

}  // namespace

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

at::Tensor GatherOnHost(const ProcessGroup& group, at::Device device, const at::Tensor& own) {
  const at::Tensor all = at::zeros({group.size(), own.numel()}, own.options());
  all[group.rank()].copy_(own);
  group.SumOnHost(all, device);
  return all;
}

Network::Network(ProcessGroup group, at::Device device, std::span<const int> nodes)
    : group_(std::move(group)),
      device_(device),
      nodes_(nodes.empty() ? layout::NodeMap(NodesByHostName(group_, device))
                           : layout::NodeMap(nodes)),
      transfers_(device) {
  TORCH_CHECK_VALUE(nodes_.ranks() == group_.size(), "nodes are given for ", nodes_.ranks(),
                    " ranks, but the group has ", group_.size());
}

void Network::AllToAll(const at::Tensor& received, const at::Tensor& sent,
                       std::vector<int64_t> receive_counts, std::vector<int64_t> send_counts) {
  const int rank = group_.rank();
  for (int peer = 0; peer < group_.size(); ++peer) {
    const int64_t bytes = send_counts[peer] * sent.size(1) * sent.element_size();
    if (peer != rank) traffic_.bytes += bytes;
    if (nodes_.NodeOf(peer) != nodes_.NodeOf(rank)) traffic_.bytes_between_nodes += bytes;
  }
  group_.AllToAll(received, sent, std::move(receive_counts), std::move(send_counts)).Wait();
}

Traffic Network::TakeTraffic() { return std::exchange(traffic_, {}); }

}  // namespace dsv::attention
