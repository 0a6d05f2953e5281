// The Slurm allocation that this process runs in, and how to start a program on one of its nodes.

#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

namespace dsv::client {

struct SlurmNode {
  int index = 0;           // Its place in the allocation.
  int allocated_gpus = 0;  // What Slurm gives the job there; 0 if it does not manage GPUs.
  int gpus = 0;            // What a worker finds there.
};

// Lists the nodes. With `wants_gpus` it runs a probe on each, since their GPUs may differ in
// number, and leaves out nodes without any if others have some. Afterwards the job's own request
// no longer applies to the job steps that this process starts.
absl::StatusOr<std::vector<SlurmNode>> InspectSlurmAllocation(bool wants_gpus);

// The words that come before a program's own, to run it once on `node` with all its GPUs.
std::vector<std::string> SrunOn(const SlurmNode& node);

}  // namespace dsv::client
