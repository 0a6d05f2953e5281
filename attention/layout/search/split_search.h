// Layouts that split heads by query groups, which balance however uneven the heads are and whether
// or not the ranks divide them.

#pragma once

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// Heads go to nodes first, so that few nodes need each, and then each node's to its ranks.
void SearchSplits(Candidates& candidates);

}  // namespace dsv::layout
