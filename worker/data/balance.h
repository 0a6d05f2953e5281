// Divides a step's samples among the data-parallel groups, so that the groups finish at about the
// same time. Which group gets a sample does not change the result.

#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "worker/data/sample_order.h"

namespace dsv::trainer {

struct DataGroups {
  int count = 1;
  int own = 0;  // The index of this rank's group.
  // Whether FSDP shards the weights across the groups. If so, the groups wait for each other at
  // every block, and each pass takes as long as the slowest group's. If not, they wait only at the
  // end of a step.
  bool share_weights = false;
  int micro_batch_size = 1;
  // Returns the work in a clip, as a positive number in any unit.
  std::function<double(const ClipShape&)> cost;
};

// Returns the micro-batches of this rank's group. Every group gets the same number, so some may be
// empty. If the groups do not share weights, the empty ones come first, and a group gets at least
// one sample if there are enough.
std::vector<MicroBatch> ShareSamples(const DataGroups& groups, std::vector<Sample> samples);

}  // namespace dsv::trainer
