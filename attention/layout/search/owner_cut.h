// Cuts light heads where the nodes' tokens meet. Each node then computes the queries that it holds,
// and only the keys that they select cross to it.

#pragma once

#include <span>
#include <vector>

#include "attention/layout/cost_model.h"
#include "attention/layout/search/fill.h"

namespace dsv::layout {

// The heads that would send less so than whole to one node, those that send least first. None
// unless each node's ranks are consecutive.
std::vector<int> HeadsThatSendLessWithLocalQueries(const CostModel& model, const BlockLoad& block);

// The shares' bins are nodes.
std::vector<Share> CutByOwner(const CostModel& model, const BlockLoad& block,
                              std::span<const int> heads);

}  // namespace dsv::layout
