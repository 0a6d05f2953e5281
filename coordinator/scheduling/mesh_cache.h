#pragma once

#include "planner/sizing/mesh_choice.h"

namespace dsv::coordinator {

// The planner's best mesh for a job on the usual cluster. Its search takes several times as long as
// the rest of a submission, and the jobs of a sweep all ask the same, so recent answers are kept.
// Thread-safe.
planner::MeshOption BestMesh(planner::JobSize job, int ranks_per_node, double memory_bytes);

}  // namespace dsv::coordinator
