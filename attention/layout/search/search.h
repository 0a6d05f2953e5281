// Finds the fastest layout for one block.

#pragma once

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// The fastest layout found that fits in memory, or else the one that is least over. Never worse
// than BestWholeHeadHybrid.
BlockPlan BestLayout(const CostModel& model, const BlockLoad& block);

// The same among the paper's layouts alone.
BlockPlan BestWholeHeadHybrid(const CostModel& model, const BlockLoad& block);

}  // namespace dsv::layout
