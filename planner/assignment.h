// One block's work items in a form that is cheap to build, since the search discards nearly all.

#pragma once

#include <vector>

#include "dsv/v1/layout.pb.h"

namespace dsv::planner {

// See v1::WorkItem.
struct Item {
  int head = 0;
  int rank = 0;
  double begin = 0;
  double end = 1;
  // Fetches only the selected keys and values.
  bool selective = false;

  bool operator==(const Item&) const = default;
};

// Ordered by head, then by query.
using Assignment = std::vector<Item>;

Assignment ToAssignment(const v1::BlockLayout& block);

// Leaves the reason empty.
v1::BlockLayout ToBlockLayout(const Assignment& items);

}  // namespace dsv::planner
