#include "worker/engine/mesh.h"

#include <numeric>
#include <utility>

namespace dsv::trainer {

void Mesh::Join(const RendezvousOptions& options, std::vector<int> rank_nodes) {
  device = options.device;
  nodes = std::move(rank_nodes);
  nodes.resize(options.ranks);
  rendezvous = std::make_shared<Rendezvous>(options);
  job = rendezvous->all();
}

void Mesh::Divide(const MeshShape& shape) {
  if (job.size() == 1) return;
  const int rank = job.rank();
  const auto connect = [&](int size, int color) {
    return size > 1 ? rendezvous->Split(color) : attention::ProcessGroup();
  };
  const int split = shape.tensor_parallel;
  const int shards = shape.weight_shards;
  context = connect(shape.context_ranks(), rank / shape.context_ranks());
  tensor = connect(split, rank / split);
  weights = connect(shards, rank / shards);
  split_weights =
      split == 1 ? weights : connect(shards / split, rank / shards * split + rank % split);
  replicas = connect(shape.replicas(), rank % shards);
}

std::vector<int> Mesh::ContextNodes() const {
  const auto first = nodes.begin() + (job.rank() - context.rank());
  return {first, first + context.size()};
}

int Mesh::RanksPerNode() const {
  int ranks = job.size();
  for (int rank = 1; rank < job.size(); ++rank) {
    if (nodes[rank] != nodes[rank - 1]) ranks = std::gcd(ranks, rank);
  }
  return ranks;
}

}  // namespace dsv::trainer
