// Finds the fastest layout (assignment of heads and queries to ranks) for one transformer block.

#pragma once

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// Returns the fastest layout found that fits in memory, or a layout that balances compute better
// and is at most 5% slower. If no layout fits, returns the layout that exceeds the memory limit
// least. The result is never worse than the result of BestWholeHeadHybrid.
BlockPlan BestLayout(const CostModel& model, const BlockLoad& block);

// Like BestLayout, but tries only layouts in which the ranks form a grid; see hybrid_search.h.
BlockPlan BestWholeHeadHybrid(const CostModel& model, const BlockLoad& block);

}  // namespace dsv::layout
