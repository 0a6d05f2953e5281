// Recommends a job's mesh, which says how many ranks (training processes) are used for data
// parallelism, for tensor parallelism and for FSDP's sharding of the weights.

#pragma once

#include <vector>

#include "dsv/v1/parallel_spec.pb.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {

struct MeshOption {
  // The job's settings, with `data_parallel`, `tensor_parallel` and `weight_shards` filled in.
  v1::ParallelSpec parallel;
  // Whether `weight_shards` came from ChooseWeightShards, rather than being set explicitly.
  bool shards_are_automatic = false;
  double step_seconds = 0;
  double memory_bytes = 0;
  bool fits = false;
};

// Returns whether the planner should choose the job's mesh. That is so if the job has several
// ranks, sets neither `data_parallel` nor `tensor_parallel`, and has `layout: planned`.
bool MeshIsAutomatic(const v1::JobSpec& spec);

// Returns a cluster with default link speeds, for use before any are measured. Compute is always
// modelled at an H100's speed, so a CPU job's link speeds are scaled up by the same factor as its
// compute. A CPU job's predicted times are therefore only good for comparing meshes.
Cluster DefaultCluster(const JobSize& job, int ranks_per_node, double memory_bytes);

// Returns every mesh that is valid for the job, best first. A mesh that fits in memory beats one
// that does not. Otherwise the faster mesh wins, but a mesh with more data or tensor parallelism
// wins only if it is at least 2% faster. All heads are assumed to be equally sparse.
std::vector<MeshOption> CompareMeshes(const JobSize& job, const Cluster& cluster);

// Writes the option's mesh into `spec`. If `shards_are_automatic`, it leaves `weight_shards` unset,
// so that the ranks can choose the value once they have measured their free memory.
void AdoptMesh(const MeshOption& option, v1::JobSpec& spec);

}  // namespace dsv::planner
