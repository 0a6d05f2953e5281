// Outside attention, each node (machine) holds, or "owns", a range of a clip's tokens. These
// functions split a very sparse attention head so that each node computes the queries that the node
// owns. Only the few keys that sparse attention selects then travel between nodes.

#pragma once

#include <span>
#include <vector>

#include "attention/layout/cost_model.h"
#include "attention/layout/search/fill.h"

namespace dsv::layout {

// Returns the heads that send fewer bytes when each node computes its own queries than when one
// node computes the whole head, ordered from fewest bytes to most. The list is empty unless each
// node's ranks are consecutive.
std::vector<int> HeadsThatSendLessWithLocalQueries(const CostModel& model, const BlockLoad& block);

// Splits each of `heads` at the boundaries between the nodes' tokens. Each Piece::bin is a node.
std::vector<Piece> CutByOwner(const CostModel& model, const BlockLoad& block,
                              std::span<const int> heads);

}  // namespace dsv::layout
