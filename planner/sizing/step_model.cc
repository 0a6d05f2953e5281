#include "planner/sizing/step_model.h"

#include <algorithm>
#include <utility>

#include "planner/live/layout_protos.h"
#include "planner/sizing/memory_counter.h"

namespace dsv::planner {
namespace {

// The forward pass's share of a block's time. Recomputation and the backward pass take the rest.
constexpr double kForwardShare = 0.27;

JobSize WithWeightShards(JobSize job, const Cluster& cluster) {
  job.spec.mutable_parallel()->set_weight_shards(
      ChooseWeightShards(job, cluster.memory_bytes, cluster.gpus_per_node));
  return job;
}

layout::CostModel AttentionModel(const JobSize& job, const Cluster& cluster,
                                 const MemoryPlan& memory) {
  layout::Topology topology = {
      .links = cluster.links,
      .attention_memory_bytes = AttentionAllowance(job, cluster.memory_bytes)};
  for (int rank = 0; rank < job.group_ranks(); ++rank) {
    topology.ranks.push_back({.node = rank / cluster.gpus_per_node});
  }
  layout::AttentionShape shape = job.attention();
  shape.kept_row_bytes = static_cast<double>(memory.kept_row_bytes);
  return {{shape, cluster.device.AttentionCosts(shape.head_dim), FootprintOf(job)}, topology};
}

double LocalTokens(const JobSize& job) {
  return static_cast<double>(job.tokens) * job.clips() / job.group_ranks();
}

}  // namespace

StepModel::StepModel(JobSize job, const Cluster& cluster)
    : job_(WithWeightShards(std::move(job), cluster)),
      cluster_(cluster),
      memory_(PlanMemory(job_, cluster.memory_bytes)),
      attention_(AttentionModel(job_, cluster, memory_)) {}

// Adds the time of a ring all-gather or reduce-scatter to `seconds`. `bytes` is the unsharded size,
// and the ring has `ranks` members, whose rank numbers are `stride` apart. Each rank has a separate
// network link, so traffic that leaves a node is divided among the ring's members on that node.
void StepModel::AddRing(int ranks, int stride, double bytes, LinkSeconds& seconds) const {
  if (ranks == 1) return;
  const layout::Links& links = cluster_.links;
  const double sent = bytes * (ranks - 1) / ranks;
  const int on_node = std::clamp(cluster_.gpus_per_node / stride, 1, ranks);
  if (on_node > 1)
    seconds.intra_node += links.latency_seconds + sent / links.intra_node_bytes_per_second;
  if (on_node < ranks) {
    seconds.inter_node +=
        links.latency_seconds + sent / (on_node * links.inter_node_bytes_per_second);
  }
}

// Returns the time of one block's tensor-parallel transfers in the forward pass, recomputation and
// the backward pass. These transfers do not overlap with compute.
double StepModel::TensorParallelSeconds() const {
  const int ranks = job_.mesh().tensor_parallel;
  const double activation = LocalTokens(job_) * job_.model.width() * job_.element_bytes();
  LinkSeconds seconds;
  AddRing(ranks, 1, ranks * activation, seconds);
  AddRing(ranks, 1, activation, seconds);
  const int exchanges = FamilyOf(job_.model).Profile(job_.model).tensor_exchanges;
  return 3 * 2 * exchanges * std::max(seconds.intra_node, seconds.inter_node);
}

StepProjection StepModel::Project(const std::vector<layout::BlockCost>& blocks) const {
  const MeshShape mesh = job_.mesh();
  const int tensor_parallel = mesh.tensor_parallel;
  const double rest = cluster_.device.RestOfBlockSeconds(job_.model, LocalTokens(job_));
  const double tensor = TensorParallelSeconds();
  const double weight_bytes = static_cast<double>(job_.element_bytes()) *
                              FamilyOf(job_.model).Profile(job_.model).block_parameters;
  const double gradient_bytes =
      job_.master_bytes() * MemoryCounter(job_, cluster_.memory_bytes).trained_per_block();
  LinkSeconds gathering;
  AddRing(mesh.weight_shards / tensor_parallel, tensor_parallel, weight_bytes / tensor_parallel,
          gathering);
  LinkSeconds reducing = gathering;
  AddRing(mesh.weight_shards / tensor_parallel, tensor_parallel, gradient_bytes / tensor_parallel,
          reducing);
  LinkSeconds last_backward = reducing;
  AddRing(mesh.replicas(), mesh.weight_shards, 2 * gradient_bytes / mesh.weight_shards,
          last_backward);

  const int passes = job_.passes();
  StepProjection step = {.attention = StepCost(blocks, passes)};
  for (int64_t index = 0; index < std::ssize(blocks); ++index) {
    const layout::BlockCost& block = blocks[index];
    // `block`'s byte counts cover all of a clip's ranks, in both the forward and backward passes.
    const double rank_passes = 2.0 * job_.group_ranks();
    const LinkSeconds attention = {
        (block.bytes_sent - block.bytes_between_nodes) / rank_passes /
            cluster_.links.intra_node_bytes_per_second,
        block.bytes_between_nodes / rank_passes / cluster_.links.inter_node_bytes_per_second};
    // Returns the block's time in a forward or backward pass, which is the longest of its compute
    // time and its intra-node and inter-node transfer times. `share` is the pass's share of the
    // block's work. `weights` is FSDP's transfer time, which overlaps with compute.
    const auto pass_seconds = [&](double share, const LinkSeconds& weights) {
      return std::max({share * (block.seconds() + rest + tensor),
                       weights.intra_node + attention.intra_node + share * tensor,
                       weights.inter_node + attention.inter_node});
    };
    const LinkSeconds& earlier_backward = index < memory_.accumulated_blocks ? gathering : reducing;
    const double seconds = passes * pass_seconds(kForwardShare, gathering) +
                           (passes - 1) * pass_seconds(1 - kForwardShare, earlier_backward) +
                           pass_seconds(1 - kForwardShare, last_backward);
    step.step_seconds += seconds;
    step.communication_seconds += std::max(0.0, seconds - passes * (block.compute_seconds + rest));
    step.attention_link_seconds += passes * block.link_seconds;
    step.hidden_link_seconds +=
        passes * std::max(0.0, block.link_seconds - block.communication_seconds);
    step.bytes_between_nodes += passes * mesh.data_parallel * block.bytes_between_nodes;
  }
  return step;
}

}  // namespace dsv::planner
