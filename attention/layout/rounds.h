// Predicts the round in which each work item runs. A round is one exchange of rows followed by at
// most one kernel call on each rank. This must agree with attention/schedule.h.

#pragma once

#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// Returns each item's round, or 0 for an item that is empty in a clip of this size. Two items of
// one head on one rank are counted separately, although the executor merges them.
std::vector<int> RoundsOf(const AttentionShape& shape, const BlockLoad& block,
                          const BlockLayout& items, int ranks);

}  // namespace dsv::layout
