// Splits a sequence into query groups. A layout (see layout.h) gives each rank fractions of a
// head's work, and this file converts those fractions to ranges of groups.
//
// A query group is a set of consecutive queries that attend to the same selected keys. A segment is
// a range of tokens whose queries all see the same keys under the attention mask (see
// attention/mask/mask.h). No group spans two segments, so a segment's last group may be short.
// Global tokens, such as text, follow the video and are grouped as part of its last segment.
//
// A group's work is proportional to the number of video keys that it sees. So equal fractions take
// about equal times under any mask, and one layout suits sequences of all sizes and masks.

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
  double queries = 0;  // The number of queries that are video tokens.
  double global_queries = 0;
  double pairs = 0;  // The number of pairs of a video query and a video key that it sees.
  // The number of video keys that any of the video queries sees. Teacher forcing puts a clean and a
  // noisy copy of a clip in the sequence. If the range has queries of both copies, and the mask
  // also has a sliding window or packed clips, this may count a key twice.
  double keys = 0;
};

class QueryGroups {
 public:
  QueryGroups(mask::Mask video, int64_t global_tokens, int64_t group_size);

  const mask::Mask& video() const { return video_; }
  int64_t tokens() const { return tokens_; }  // This includes the global tokens.
  int64_t count() const { return starts_.back().group; }
  GroupRange all() const { return {0, count()}; }

  // Returns the group boundary that is nearest to `fraction` (from 0 to 1) of the work.
  int64_t GroupAt(double fraction) const;
  // Returns the fraction of the work that comes before `group`. This is the inverse of GroupAt.
  double FractionAt(int64_t group) const;
  double ShareOf(GroupRange range) const { return FractionAt(range.end) - FractionAt(range.begin); }
  // Returns the groups that `item` covers. The range may be empty.
  GroupRange Of(const WorkItem& item) const { return {GroupAt(item.begin), GroupAt(item.end)}; }

  TokenRange Tokens(GroupRange range) const { return {TokenAt(range.begin), TokenAt(range.end)}; }
  // Returns the number of groups that start before `token`.
  int64_t GroupsBefore(int64_t token) const;
  // Extends `range` to the boundaries of the cells that it touches, leaving global tokens alone. A
  // cell is a range of up to 8,192 tokens of one segment. To group similar queries together, DSV
  // sorts the tokens within each cell, so a rank that computes any of them needs the whole cell.
  TokenRange WholeCells(TokenRange range) const;

  // The layout search calls this very often, so it uses prefix sums instead of a loop.
  RangeWork WorkOf(GroupRange range) const;
  // Returns the keys that any of `queries` sees, as ascending ranges that do not touch. Every query
  // sees the global keys. Global queries see the video's keys only if the mask hides nothing.
  std::vector<TokenRange> VisibleFrom(std::span<const TokenRange> queries) const;

 private:
  // Describes the start of a segment. The first four fields are sums over all earlier segments, and
  // the next two are what each group or query of this segment adds to `work` and `pairs`.
  struct Start {
    int64_t group = 0;
    int64_t token = 0;
    double work = 0;
    double pairs = 0;
    double work_per_group = 0;
    double pairs_per_query = 0;
    // The number of keys that a segment sees but its predecessor does not, summed over this segment
    // and all earlier ones.
    double new_keys = 0;
    double keys_end = 0;  // One past the last key that this or any earlier segment sees.
  };

  // Returns the Start of the last segment whose field `total` is at most `value`.
  template <typename Number>
  const Start& SegmentAt(Number Start::* total, Number value) const;
  int64_t TokenAt(int64_t group) const;

  mask::Mask video_;
  int64_t tokens_;
  int64_t group_size_;
  std::vector<Start> starts_;  // One entry for each segment, and then one for the sequence's end.
};

}  // namespace dsv::layout
