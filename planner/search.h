// Finds the fastest layout for one block.

#pragma once

#include "planner/contest.h"

namespace dsv::planner {

// The fastest layout found that fits in memory, or else the one that is least over. Never worse
// than BestWholeHeadHybrid.
BlockPlan BestLayout(const CostModel& model, const v1::BlockSparsity& block);

// The same among the paper's layouts alone.
BlockPlan BestWholeHeadHybrid(const CostModel& model, const v1::BlockSparsity& block);

}  // namespace dsv::planner
