#include "attention/layout/traffic.h"

#include <algorithm>
#include <utility>

namespace dsv::layout {

Shards::Shards(NodeMap node_map, int64_t token_count, int64_t unit)
    : nodes(std::move(node_map)),
      tokens(token_count),
      node_share(nodes.nodes()),
      supply(nodes.ranks()) {
  for (int rank = 0; rank < nodes.ranks(); ++rank) {
    const TokenRange shard = ShardTokens(rank, nodes.ranks(), tokens, unit);
    const double share = static_cast<double>(shard.size()) / tokens;
    begin.push_back(shard.begin);
    if (rank == 0 || run_node.back() != nodes.NodeOf(rank)) {
      run_begin.push_back(shard.begin);
      run_node.push_back(nodes.NodeOf(rank));
    }
    node_share[nodes.NodeOf(rank)] += share;
    for (int node = 0; node < (nodes.relays() ? nodes.nodes() : 1); ++node) {
      supply[nodes.Relay(rank, node)] += share;
    }
  }
  begin.push_back(tokens);
  run_begin.push_back(tokens);
}

HopTraffic::HopTraffic(const Shards& shards, Kind kind, int rounds)
    : shards_(shards),
      across_(kind == Kind::kAcross),
      count_(across_ ? shards.nodes.nodes() : shards.nodes.ranks()),
      ends_(rounds * count_) {}

void HopTraffic::AddFetch(int round, int receiver, TokenRange range, double weight) {
  // The ranks that own tokens are assigned to relay ranks round-robin. So a range that spans at
  // least this number of owners is assumed to put equal traffic on all of a node's relay ranks.
  constexpr int kManyHolders = 8;
  const NodeMap& nodes = shards_.nodes;
  const double per_token = weight / shards_.tokens;
  if (range.size() == shards_.tokens ||
      (!across_ && nodes.relays() &&
       range.size() * nodes.ranks() >= kManyHolders * shards_.tokens)) {
    At(round, receiver).even += per_token * range.size();
    return;
  }
  const std::vector<int64_t>& begins = across_ ? shards_.run_begin : shards_.begin;
  auto end = std::ranges::upper_bound(begins, range.begin);
  for (int64_t at = range.begin; at < range.end; at = *end++) {
    const int holder = static_cast<int>(end - begins.begin()) - 1;
    const int sender =
        across_ ? shards_.run_node[holder] : nodes.Relay(holder, nodes.NodeOf(receiver));
    if (sender == receiver) continue;
    const double amount = per_token * (std::min(range.end, *end) - at);
    At(round, receiver).in += amount;
    At(round, sender).out += amount;
  }
}

HopLoad HopTraffic::Load(int round) const {
  constexpr double kRoundingError = 1e-12;
  const NodeMap& nodes = shards_.nodes;
  const End* ends = &ends_[round * count_];
  HopLoad load;
  const auto add = [&](int index, double all_even) {
    const End& end = ends[index];
    const double own = across_ ? shards_.node_share[index] : shards_.supply[index];
    const double in = end.in + end.even * (1 - own);
    // Links are full duplex, so only the busier direction counts.
    const double busier = std::max(in, end.out + own * (all_even - end.even));
    load.busiest = std::max(load.busiest, across_ ? busier / nodes.Members(index).size() : busier);
    load.total += in;
  };
  if (!across_ && nodes.relays()) {
    for (int node = 0; node < nodes.nodes(); ++node) {
      double all_even = 0;
      for (const int rank : nodes.Members(node)) all_even += ends[rank].even;
      for (const int rank : nodes.Members(node)) add(rank, all_even);
    }
  } else {
    double all_even = 0;
    for (int index = 0; index < count_; ++index) all_even += ends[index].even;
    for (int index = 0; index < count_; ++index) add(index, all_even);
  }
  return load.total < kRoundingError ? HopLoad() : load;
}

}  // namespace dsv::layout
