// The Slurm allocation that this process runs in, and how to start a program on one of its nodes.

#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

namespace dsv::client {

struct SlurmNode {
  int index = 0;           // The node's position in the allocation.
  int allocated_gpus = 0;  // The GPUs that Slurm allocated; 0 if Slurm does not manage GPUs.
  int gpus = 0;            // The GPUs that a worker finds on the node.
};

// Lists the nodes. With `wants_gpus`, it counts the GPUs on each node and omits the nodes that have
// none, unless all have none. Afterwards, srun commands from this process no longer inherit the
// Slurm job's resource request.
absl::StatusOr<std::vector<SlurmNode>> InspectSlurmAllocation(bool wants_gpus);

// Returns the srun prefix that runs a command once on `node`, with all of the node's GPUs.
std::vector<std::string> SrunOn(const SlurmNode& node);

}  // namespace dsv::client
