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
  // The option or key that gave the job's mean density. It is empty if the density is only assumed.
  std::string density_source;
  double density = 1;
  // The meshes (ways to group the ranks) that were compared, best first. `job` uses the best. The
  // list is empty if the job set its own mesh or if none fits.
  std::vector<planner::MeshOption> meshes;
  std::vector<layout::BlockLoad> heads;
  planner::Projection projection;
  // The result of the memory check that submitting the job would make.
  absl::Status fit;
};

std::string PlanAsText(const PlanReport& report);

// docs/scaling.md lists the keys.
std::string PlanAsJson(const PlanReport& report);

}  // namespace dsv::client
