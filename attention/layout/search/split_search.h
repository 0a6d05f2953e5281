// Searches layouts in which a head's queries may be split unevenly between ranks. Such layouts can
// balance the ranks even if the heads' costs differ widely or the number of heads is not a multiple
// of the number of ranks.

#pragma once

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// Adds layouts with split heads to `candidates`. The search first assigns heads to nodes, so that
// few nodes must fetch each head, and then divides each node's work among its ranks.
void SearchSplits(Candidates& candidates);

}  // namespace dsv::layout
