// Finds the fastest layout for one block.

#pragma once

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// Returns the fastest layout found that fits in memory, or a better balanced one that is at most 5%
// slower. If none fits, it returns the one that is least over the limit. The result is never worse
// than BestWholeHeadHybrid's.
BlockPlan BestLayout(const CostModel& model, const BlockLoad& block);

// Makes the same search, but only among layouts in which the ranks form a grid, where each column
// takes whole heads and each row an equal share of their work.
BlockPlan BestWholeHeadHybrid(const CostModel& model, const BlockLoad& block);

}  // namespace dsv::layout
