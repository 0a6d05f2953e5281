// Finds the fastest layout for one block.

#pragma once

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// Returns the fastest layout found that fits in memory. If none fits, it returns the one that is
// least over the limit. The result is never worse than BestWholeHeadHybrid's.
BlockPlan BestLayout(const CostModel& model, const BlockLoad& block);

// The same search, limited to the grids of hybrid_search.h.
BlockPlan BestWholeHeadHybrid(const CostModel& model, const BlockLoad& block);

}  // namespace dsv::layout
