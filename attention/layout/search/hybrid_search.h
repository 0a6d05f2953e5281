// Searches the DSV paper's hybrid layouts, which combine head and sequence parallelism. The ranks
// form a grid. Each column gets some of the heads, and the ranks in a column split those heads'
// queries into ranges of equal work, one range for each row.

#pragma once

#include <vector>

#include "attention/layout/search/candidates.h"

namespace dsv::layout {

// A grid of one row is plain head parallelism, and a grid of one column is sequence parallelism.
struct Grid {
  int columns = 1;
  int rows = 1;
  // If true, the ranks of each row are consecutive, and so tend to be on the same node. If false,
  // the ranks of each column are consecutive.
  bool heads_inside = true;

  int RankAt(int row, int column) const {
    return heads_inside ? row * columns + column : column * rows + row;
  }
};

BlockLayout HybridLayout(const Grid& grid, const std::vector<int>& column_of_head);

// Adds layouts for every shape of grid to `candidates`, or only for the most promising shapes if
// there are over 16 ranks. Heads are assigned to columns greedily, and then moved or swapped to
// improve the balance. If there are few possible assignments, every assignment is tried.
void SearchHybrids(Candidates& candidates);

}  // namespace dsv::layout
