// Decides when a model in training should change its layout, and to which layout. A layout says
// which rank computes which heads and queries; see layout.h.
//
// The coordinator service (planner/live/planner.h) and the library (attention/rebalancer.h) both
// use Policy. Policy reads no clock and remembers nothing between calls: the caller keeps History.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attention/layout/measurements.h"
#include "attention/layout/proposal.h"

namespace dsv::layout {

// The number of most recent steps that the caller needs to keep in History::steps.
inline constexpr int kRecentSteps = 32;

// Callers should call Policy::Decide whenever the heads' sparsity changes, and also at least once
// in this number of steps, because a rank can slow down at any time.
inline constexpr int kReplanEverySteps = 8;

// Describes how sparse every attention head will be in the next training step.
struct HeadLoads {
  bool sparse = false;  // Whether the next step runs sparse attention.
  std::vector<BlockLoad> blocks;
  // The fraction of the clips in each band (range) of diffusion noise levels, or an empty list.
  std::vector<double> band_shares;
};

// Records a change of layout, for use in later decisions.
struct Change {
  int64_t step = 0;  // The last step before the change.
  // Each rank's measured time divided by the fastest rank's time for the same work.
  std::vector<double> slowdowns;
  double predicted_gain = 0;  // The fraction of attention's time that the change should save.
  // Present only if this change reverted an earlier change that had made steps slower. The value is
  // the earlier change's `predicted_gain`.
  std::optional<double> reverted_gain;
  // The step times before and after this change. The caller stores MeasureChange's result here.
  std::optional<MeasuredChange> measured;
};

struct History {
  int64_t step = 0;  // The last step that has ended.
  // The current layout, and its version number (see StepRecord::layout_version).
  Layout layout;
  int64_t version = 0;
  // The change that led to the current layout, or nothing if the layout has never changed.
  std::optional<Change> change;
  // The layout before `change`. If `previous` is absent, the policy cannot revert the change.
  std::optional<Layout> previous;
  std::vector<StepRecord> steps;  // The most recent steps, oldest first.
};

struct Decision {
  // The caller switches to `proposal.layout` if `change` is present, and otherwise does nothing.
  std::optional<Change> change;
  Proposal proposal;
  std::string reason;  // Explains the decision to the user.
};

class Policy {
 public:
  // `nodes` has the node (machine) number of each rank in the context-parallel group.
  Policy(const AttentionShape& shape, const Costs& costs, const Links& links,
         std::vector<int> nodes);

  // Reverts the last change of layout if that change made steps slower. Otherwise proposes the best
  // layout for the heads' sparsity and the ranks' measured speeds. The current layout stays if the
  // last change is too recent, or if the predicted saving in time is too small.
  Decision Decide(const HeadLoads& heads, const History& history) const;

  // Returns the cost model that Decide uses. Change::slowdowns explains `slowdowns`.
  CostModel Model(const HeadLoads& heads, const std::vector<double>& slowdowns) const;

 private:
  std::vector<double> Slowdowns(const HeadLoads& heads, const History& history) const;

  AttentionShape shape_;
  Costs costs_;
  Links links_;
  std::vector<int> nodes_;
};

}  // namespace dsv::layout
