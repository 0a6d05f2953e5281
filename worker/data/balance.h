// Shares a step's samples out among the data-parallel groups, so that they finish together. Who
// takes a sample changes no result.

#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "worker/data/sample_order.h"

namespace dsv::trainer {

struct DataGroups {
  int count = 1;
  int own = 0;
  // Groups that gather weights from each other meet at every block, so each of their passes takes
  // as long as the longest. Others meet only at the end of a step.
  bool share_weights = false;
  int micro_batch_size = 1;
  // The work in a clip, in any unit; above 0.
  std::function<double(const ClipShape&)> cost;
};

class ClipBalancer {
 public:
  explicit ClipBalancer(DataGroups groups) : groups_(std::move(groups)) {}

  // This group's passes; every group gets equally many. Groups that do not share weights skip their
  // empty ones, which come first, and have at least one other if there is a sample for each.
  std::vector<MicroBatch> Share(std::vector<Sample> samples) const;

 private:
  using Shares = std::vector<std::vector<MicroBatch>>;  // By group.

  // Both take the costliest first, and make micro-batches of at most `most`.
  Shares InRounds(const std::vector<Sample>& samples, int64_t most) const;
  Shares ByLoad(const std::vector<Sample>& samples, int64_t most) const;

  DataGroups groups_;
};

}  // namespace dsv::trainer
