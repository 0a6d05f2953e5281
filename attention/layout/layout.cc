#include "attention/layout/layout.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "kernels/runs.h"

namespace dsv::layout {
namespace {

// Concatenates `parts`, with numbers at full precision so that errors show tiny gaps between items.
template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  text.precision(17);
  (text << ... << parts);
  return text.str();
}

std::optional<std::string> ValidationError(const WorkItem& item, int heads, int ranks) {
  if (item.head < 0 || item.head >= heads) {
    return Text("head is ", item.head, "; allowed: 0 to ", heads - 1);
  }
  if (item.rank < 0 || item.rank >= ranks) {
    return Text("rank is ", item.rank, "; allowed: 0 to ", ranks - 1);
  }
  if (0 <= item.begin && item.begin <= item.end && item.end <= 1) return std::nullopt;
  return Text("queries are [", item.begin, ", ", item.end,
              "); allowed: 0 <= query_begin <= query_end <= 1");
}

}  // namespace

int64_t CountTokens(std::span<const TokenRange> ranges, TokenRange limits) {
  int64_t count = 0;
  for (const TokenRange& range : ranges) count += range.Intersect(limits).size();
  return count;
}

double ShardFraction(int rank, int ranks) { return static_cast<double>(rank) / ranks; }

TokenRange ShardTokens(int rank, int ranks, int64_t tokens, int64_t unit) {
  const auto units = static_cast<double>(kernels::CeilDiv(tokens, unit));
  const auto start = [&](int of) {
    return std::min<int64_t>(std::llround(ShardFraction(of, ranks) * units) * unit, tokens);
  };
  return {start(rank), start(rank + 1)};
}

BlockLayout UlyssesLayout(int heads, int ranks) {
  BlockLayout items;
  for (int head = 0; head < heads; ++head) items.push_back({head, head * ranks / heads});
  return items;
}

BlockLayout AllGatherLayout(int heads, int ranks) {
  BlockLayout items;
  for (int head = 0; head < heads; ++head) {
    for (int rank = 0; rank < ranks; ++rank) {
      items.push_back({head, rank, ShardFraction(rank, ranks), ShardFraction(rank + 1, ranks)});
    }
  }
  return items;
}

std::optional<std::string> ValidationError(const BlockLayout& items, int heads, int ranks) {
  // The next item must belong to `head`, and its `begin` must equal `covered`. Fractions are
  // compared exactly, because on a large clip any difference could skip or repeat some queries.
  int head = 0;
  double covered = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    const WorkItem& item = items[i];
    if (const auto error = ValidationError(item, heads, ranks))
      return Text("item ", i, ": ", *error);
    if (covered == 1 && item.head != head) {
      ++head;
      covered = 0;
    }
    if (item.head != head || item.begin != covered) {
      return Text("item ", i, " starts head ", item.head, " at ", item.begin, ", but head ", head,
                  " at ", covered,
                  " comes next; items must be in order and cover each head's [0, 1) exactly once");
    }
    covered = item.end;
  }
  if (covered < 1) return Text("no item covers head ", head, " from ", covered, " on");
  if (head + 1 < heads) return Text("no item covers head ", head + 1, " of ", heads);
  return std::nullopt;
}

}  // namespace dsv::layout
