#include "common/layout.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace dsv {
namespace {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

absl::Status ValidateItem(const v1::WorkItem& item, int heads, int ranks) {
  if (item.head() < 0 || item.head() >= heads) {
    return Invalid("head is %d; allowed: 0 to %d", item.head(), heads - 1);
  }
  if (item.rank() < 0 || item.rank() >= ranks) {
    return Invalid("rank is %d; allowed: 0 to %d", item.rank(), ranks - 1);
  }
  if (item.key_transfer() != v1::KEY_TRANSFER_ALL &&
      item.key_transfer() != v1::KEY_TRANSFER_SELECTED) {
    return Invalid("key_transfer is %d; allowed: KEY_TRANSFER_ALL, KEY_TRANSFER_SELECTED",
                   static_cast<int>(item.key_transfer()));
  }
  const bool ordered =  // False for NaN too.
      0 <= item.query_begin() && item.query_begin() <= item.query_end() && item.query_end() <= 1;
  if (!ordered) {
    return Invalid("queries are [%g, %g); allowed: 0 <= query_begin <= query_end <= 1",
                   item.query_begin(), item.query_end());
  }
  return absl::OkStatus();
}

}  // namespace

int64_t GroupAt(double fraction, int64_t groups) {
  return static_cast<int64_t>(std::floor(fraction * static_cast<double>(groups) + 0.5));
}

double ShardFraction(int rank, int ranks) { return static_cast<double>(rank) / ranks; }

GroupRange ShardGroups(int rank, int ranks, int64_t groups) {
  return {GroupAt(ShardFraction(rank, ranks), groups),
          GroupAt(ShardFraction(rank + 1, ranks), groups)};
}

GroupRange ItemGroups(const v1::WorkItem& item, int64_t groups) {
  return {GroupAt(item.query_begin(), groups), GroupAt(item.query_end(), groups)};
}

void AddWorkItem(v1::BlockLayout& block, int head, double query_begin, double query_end, int rank,
                 v1::KeyTransfer key_transfer) {
  v1::WorkItem& item = *block.add_items();
  item.set_head(head);
  item.set_query_begin(query_begin);
  item.set_query_end(query_end);
  item.set_rank(rank);
  item.set_key_transfer(key_transfer);
}

v1::BlockLayout UlyssesBlockLayout(int heads, int ranks) {
  v1::BlockLayout block;
  for (int head = 0; head < heads; ++head) {
    AddWorkItem(block, head, 0, 1, head * ranks / heads, v1::KEY_TRANSFER_ALL);
  }
  block.set_reason("Ulysses: whole heads, dealt out evenly");
  return block;
}

v1::BlockLayout AllGatherBlockLayout(int heads, int ranks) {
  v1::BlockLayout block;
  for (int head = 0; head < heads; ++head) {
    for (int rank = 0; rank < ranks; ++rank) {
      AddWorkItem(block, head, ShardFraction(rank, ranks), ShardFraction(rank + 1, ranks), rank,
                  v1::KEY_TRANSFER_ALL);
    }
  }
  block.set_reason("all-gather: queries stay, and every rank receives all keys and values");
  return block;
}

v1::Layout InitialLayout(v1::LayoutPolicy policy, const LayoutShape& shape) {
  const v1::BlockLayout block = policy == v1::LAYOUT_POLICY_ALL_GATHER
                                    ? AllGatherBlockLayout(shape.heads, shape.ranks)
                                    : UlyssesBlockLayout(shape.heads, shape.ranks);
  v1::Layout layout;
  layout.set_ranks(shape.ranks);
  for (int i = 0; i < shape.blocks; ++i) *layout.add_blocks() = block;
  return layout;
}

absl::Status ValidateBlockLayout(const v1::BlockLayout& block, int heads, int ranks) {
  // The next item must start here. Ends are compared exactly: fractions that differ at all fall
  // into different groups in a clip of some size.
  int head = 0;
  double covered = 0;
  for (int i = 0; i < block.items_size(); ++i) {
    const v1::WorkItem& item = block.items(i);
    if (const absl::Status status = ValidateItem(item, heads, ranks); !status.ok()) {
      return Invalid("item %d: %s", i, status.message());
    }
    if (covered == 1 && item.head() != head) {
      ++head;
      covered = 0;
    }
    if (item.head() != head || item.query_begin() != covered) {
      return Invalid(
          "item %d starts head %d at %.17g, but head %d at %.17g comes next; items must be in "
          "order and cover each head's [0, 1) exactly once",
          i, item.head(), item.query_begin(), head, covered);
    }
    covered = item.query_end();
  }
  if (covered < 1) return Invalid("no item covers head %d from %.17g on", head, covered);
  if (head + 1 < heads) return Invalid("no item covers head %d of %d", head + 1, heads);
  return absl::OkStatus();
}

absl::Status ValidateLayout(const v1::Layout& layout, const LayoutShape& shape) {
  const std::string name = absl::StrCat("layout ", layout.version());
  if (layout.ranks() != shape.ranks) {
    return Invalid("%s is for %d ranks, but the group has %d", name, layout.ranks(), shape.ranks);
  }
  if (layout.blocks_size() != shape.blocks) {
    return Invalid("%s has %d blocks, but the model has %d", name, layout.blocks_size(),
                   shape.blocks);
  }
  for (int i = 0; i < shape.blocks; ++i) {
    const absl::Status status = ValidateBlockLayout(layout.blocks(i), shape.heads, shape.ranks);
    if (!status.ok()) return Invalid("%s, block %d: %s", name, i, status.message());
  }
  return absl::OkStatus();
}

}  // namespace dsv
