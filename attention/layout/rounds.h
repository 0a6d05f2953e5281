// The round in which each work item runs, as attention/schedule.h will have it.

#pragma once

#include <vector>

#include "attention/layout/cost_model.h"

namespace dsv::layout {

// By item; 0 for one that is empty in a clip of this size. An item counts as a task of its own even
// where its rank has another of the same head.
std::vector<int> RoundsOf(const Workload& workload, const BlockLoad& block,
                          const BlockLayout& items, int ranks);

}  // namespace dsv::layout
