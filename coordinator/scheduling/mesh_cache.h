#pragma once

#include "planner/sizing/mesh_choice.h"

namespace dsv::coordinator {

// Returns the planner's best mesh for a job, assuming the usual link speeds. The search takes
// several times as long as the rest of a submission, and the jobs of a sweep all ask the same
// question, so recent answers are cached. It is thread-safe.
planner::MeshOption BestMesh(planner::JobSize job, int ranks_per_node, double memory_bytes);

}  // namespace dsv::coordinator
