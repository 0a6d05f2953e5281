// Recommends a job's mesh, which says how many ranks (training processes) are used for data
// parallelism, for tensor parallelism and for FSDP's sharding of the weights.

#pragma once

#include <vector>

#include "dsv/v1/parallel_spec.pb.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {

struct MeshOption {
  // The job's `parallel` settings, with `data_parallel`, `tensor_parallel` and `weight_shards` set.
  v1::ParallelSpec parallel;
  // Whether `weight_shards` came from ChooseWeightShards, rather than being set explicitly.
  bool shards_are_automatic = false;
  double step_seconds = 0;
  double memory_bytes = 0;
  bool fits = false;
};

// Returns whether the planner should choose the job's mesh. Returns true if the job has several
// ranks, sets neither `data_parallel` nor `tensor_parallel`, and has `layout: planned`.
bool MeshIsAutomatic(const v1::JobSpec& spec);

// Returns a cluster with default link speeds, for use before the links are measured. The planner
// models even a CPU as an H100, so a CPU job's links are sped up by the ratio of an H100's speed to
// a CPU core's. A CPU job's predicted times are therefore only good for comparing meshes.
Cluster DefaultCluster(const JobSize& job, int ranks_per_node, double memory_bytes);

// Returns the meshes that were tried for the job, best first. A mesh that fits in memory beats a
// mesh that does not. Among meshes that fit, the fastest wins, but more data or tensor parallelism
// must save at least 2% of the step time. All attention heads are assumed to be equally sparse.
std::vector<MeshOption> CompareMeshes(const JobSize& job, const Cluster& cluster);

// Writes the option's mesh into `spec`. If `option.shards_are_automatic`, `weight_shards` stays
// unset, so that the ranks can choose the value once they have measured their free memory.
void AdoptMesh(const MeshOption& option, v1::JobSpec& spec);

}  // namespace dsv::planner
