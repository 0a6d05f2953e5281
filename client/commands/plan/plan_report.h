// What `dsv plan` prints.

#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "planner/sizing/mesh_choice.h"
#include "planner/sizing/projection.h"

namespace dsv::client {

struct PlanReport {
  planner::JobSize job;
  planner::Cluster cluster;
  // Best first, if the job left its mesh open and one fits; it has then taken the best.
  std::vector<planner::MeshOption> meshes;
  std::vector<layout::BlockLoad> heads;
  planner::Projection projection;
  // What submission would say about memory.
  absl::Status fit;
};

std::string PlanAsText(const PlanReport& report);

// docs/scaling.md lists the keys.
std::string PlanAsJson(const PlanReport& report);

}  // namespace dsv::client
