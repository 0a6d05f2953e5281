#include "planner/assignment.h"

#include "common/layout.h"

namespace dsv::planner {

Assignment ToAssignment(const v1::BlockLayout& block) {
  Assignment items;
  items.reserve(block.items_size());
  for (const v1::WorkItem& item : block.items()) {
    items.push_back({.head = item.head(),
                     .rank = item.rank(),
                     .begin = item.query_begin(),
                     .end = item.query_end(),
                     .selective = item.key_transfer() == v1::KEY_TRANSFER_SELECTED});
  }
  return items;
}

v1::BlockLayout ToBlockLayout(const Assignment& items) {
  v1::BlockLayout block;
  for (const Item& item : items) {
    AddWorkItem(block, item.head, item.begin, item.end, item.rank,
                item.selective ? v1::KEY_TRANSFER_SELECTED : v1::KEY_TRANSFER_ALL);
  }
  return block;
}

}  // namespace dsv::planner
