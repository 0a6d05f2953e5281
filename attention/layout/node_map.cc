#include "attention/layout/node_map.h"

#include <map>

namespace dsv::layout {

NodeMap::NodeMap(std::span<const int> labels) : place_(labels.size()) {
  std::map<int, int> numbers;
  for (const int label : labels) {
    const int node = numbers.emplace(label, nodes()).first->second;
    if (node == nodes()) members_.emplace_back();
    members_[node].push_back(ranks());
    node_of_.push_back(node);
  }
  int place = 0;
  for (const std::vector<int>& members : members_) {
    for (const int rank : members) place_[rank] = place++;
  }
}

int NodeMap::Relay(int source, int node) const {
  if (!relays() || NodeOf(source) == node) return source;
  return members_[node][place_[source] % members_[node].size()];
}

}  // namespace dsv::layout
