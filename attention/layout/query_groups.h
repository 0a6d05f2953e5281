// Cuts a sequence into query groups, and turns a layout's fractions into ranges of those groups.
//
// A query group is a run of queries that share one list of keys. A segment is a range of tokens
// whose queries all see the same keys (see attention/mask/mask.h). Groups start anew at each
// segment, so a segment's last group may be short. Global tokens, such as text, follow the video
// and continue the groups of its last segment.
//
// A layout's fractions are fractions of the visible work: each group counts in proportion to the
// number of video keys that it sees. So two items of equal length take about equal times under any
// mask, and one layout serves sequences of all sizes and masks.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/layout.h"
#include "attention/mask/mask.h"

namespace dsv::layout {

// The query groups [begin, end) of one sequence.
struct GroupRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const GroupRange&) const = default;
};

// The amount of attention that a range of query groups computes.
struct RangeWork {
  double queries = 0;  // Those of the video.
  double global_queries = 0;
  double pairs = 0;  // The visible pairs of a video query and a video key.
  // The video keys that any of the video queries sees. Under teacher forcing with a window or
  // packed clips, a key may be counted twice if the range has both its clean and its noisy queries.
  double keys = 0;
};

class QueryGroups {
 public:
  QueryGroups(mask::Mask video, int64_t global_tokens, int64_t group_size);

  const mask::Mask& video() const { return video_; }
  int64_t tokens() const { return tokens_; }  // This includes the global tokens.
  int64_t count() const { return starts_.back().group; }
  GroupRange all() const { return {0, count()}; }

  // Returns the boundary between groups that is nearest to `fraction`, in [0, 1], of the work.
  int64_t GroupAt(double fraction) const;
  // Returns the fraction of the work that comes before `group`. GroupAt undoes it.
  double FractionAt(int64_t group) const;
  double ShareOf(GroupRange range) const { return FractionAt(range.end) - FractionAt(range.begin); }
  // Returns the groups that `item` covers. The range may be empty.
  GroupRange Of(const WorkItem& item) const { return {GroupAt(item.begin), GroupAt(item.end)}; }

  TokenRange Tokens(GroupRange range) const { return {TokenAt(range.begin), TokenAt(range.end)}; }
  // Returns the number of groups that start before `token`.
  int64_t GroupsBefore(int64_t token) const;
  // Widens the video's part of `range` to whole cells. A cell is a run of up to 8,192 tokens of one
  // segment. When similar queries are grouped together ("grouping by content"), tokens are
  // reordered within each cell.
  TokenRange WholeCells(TokenRange range) const;

  // The search for a layout calls this very often, so it does not visit the range's segments.
  RangeWork WorkOf(GroupRange range) const;
  // Returns the keys that any of `queries` sees, in ascending ranges with gaps between. Every query
  // sees the global keys, but global queries see the video only if its mask is full.
  std::vector<TokenRange> VisibleFrom(std::span<const TokenRange> queries) const;

 private:
  // The totals before one segment, and what each of its groups and queries adds to them.
  struct Start {
    int64_t group = 0;
    int64_t token = 0;
    double work = 0;
    double pairs = 0;
    double work_per_group = 0;
    double pairs_per_query = 0;
    // This is summed over the segments up to and including this one: the keys that a segment sees
    // and the one before it does not.
    double new_keys = 0;
    double keys_end = 0;  // None of those segments sees a key from here on.
  };

  // Returns the last segment whose `total` is at most `value`.
  template <typename Number>
  const Start& SegmentAt(Number Start::* total, Number value) const;
  int64_t TokenAt(int64_t group) const;

  mask::Mask video_;
  int64_t tokens_;
  int64_t group_size_;
  std::vector<Start> starts_;  // One entry for each segment, and then one for the sequence's end.
};

}  // namespace dsv::layout
