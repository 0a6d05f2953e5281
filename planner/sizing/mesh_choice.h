// Recommends how to group a job's ranks.

#pragma once

#include <vector>

#include "dsv/v1/parallel_spec.pb.h"
#include "planner/sizing/step_model.h"

namespace dsv::planner {

struct MeshOption {
  // With `data_parallel`, `tensor_parallel` and `weight_shards` set.
  v1::ParallelSpec parallel;
  bool shards_are_usual = false;  // The ranks would choose them by themselves.
  double step_seconds = 0;
  double memory_bytes = 0;
  bool fits = false;
};

// Whether the job leaves the grouping to the planner: it names no group, pins no layout, and cannot
// shrink.
bool LeavesMeshOpen(const v1::JobSpec& spec);

// Before any link is measured. Steps are modelled on H100s, so for a job on CPUs the links are made
// faster by as much as its compute is slower; the times then serve only to compare meshes.
Cluster UsualCluster(const JobSize& job, int ranks_per_node, double memory_bytes);

// Every mesh that the job's batch, model and weight shards allow, with each head at the job's
// density; best first. One that fits beats one that does not; then the faster wins, but a mesh with
// more groups must be clearly faster.
std::vector<MeshOption> CompareMeshes(const JobSize& job, const Cluster& cluster);

// Gives `spec` the option's groups. Usual weight shards are left to the ranks, which know their
// memory.
void AdoptMesh(const MeshOption& option, v1::JobSpec& spec);

}  // namespace dsv::planner
