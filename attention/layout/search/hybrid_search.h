// The paper's layouts: ranks form a grid, each column takes whole heads, and each row takes an
// equal slice of the queries.

#pragma once

#include <vector>

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// One row is plain head-wise parallelism, and one column is sequence-wise.
struct Grid {
  int columns = 1;
  int rows = 1;
  // Whether a row's ranks are consecutive, and so share a node, or a column's.
  bool heads_inside = true;

  int RankAt(int row, int column) const {
    return heads_inside ? row * columns + column : column * rows + row;
  }
};

BlockLayout HybridLayout(const Grid& grid, const std::vector<int>& column_of_head);

// Enters every grid, or in a large group the most promising, with its heads balanced over the
// columns: exhaustively where that is cheap, and otherwise heaviest first, followed by moves and
// swaps.
void SearchHybrids(Candidates& candidates);

}  // namespace dsv::layout
