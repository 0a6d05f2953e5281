// A layout says which rank computes which heads and queries, and the layout policy
// (layout/policy.h) decides when to change it. The coordinator service normally runs that policy.
// Rebalancer runs the policy inside the ranks, for a training loop that has no coordinator.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "attention/exchange/network.h"
#include "attention/layout/policy.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// Every rank of a context-parallel group must make the same calls. Rank 0 chooses each layout and
// broadcasts the choice, because differences in timings or rounding could make the ranks disagree.
class Rebalancer {
 public:
  struct Step {
    int64_t number = 0;
    // `record.layout_version` is ignored, and `record.rank_seconds` holds only this rank's time.
    layout::StepRecord record;
    bool heads_changed = false;
    layout::AttentionShape shape;
    // The fraction of the clips so far in each band (range) of noise levels. It may be empty.
    std::vector<double> band_shares;
  };

  // `controller` and `network` must outlive this object. A transfer speed or latency that is 0 in
  // `links` is replaced by the default for the device type.
  Rebalancer(const sparsity::Controller& controller, const Network& network,
             const layout::Costs& costs, const layout::Links& links);

  // Call this after each training step. If the policy chooses a new layout, Update stores that
  // layout in `current`, adds a line for the log to `notes` and returns true.
  bool Update(const Step& step, layout::Layout& current, std::vector<std::string>& notes);

 private:
  void GatherTimes();
  layout::Decision Decide(const Step& step);

  const sparsity::Controller& controller_;
  const Network& network_;
  layout::Costs costs_;
  layout::Links links_;
  layout::History history_;  // Only rank 0's record of layout changes is complete.
  // How many of the newest steps in `history_` still lack the other ranks' times.
  int64_t ungathered_ = 0;
};

}  // namespace dsv::attention
