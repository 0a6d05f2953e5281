// Splits a sequence into query groups. A layout (see layout.h) gives each rank fractions of a
// head's work, and this file converts those fractions to ranges of groups.
//
// A query group is a set of consecutive queries that attend to the same selected keys. A segment is
// a range of tokens whose queries all see the same keys under the attention mask (see
// attention/mask/mask.h). No group spans two segments, so a segment's last group may be short.
// Global tokens, such as text, follow the video and are grouped as part of its last segment.
//
// A group's work is proportional to the number of video keys that its queries see. So equal
// fractions of the work take about equal times, and one layout suits all sequence sizes and masks.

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
  double pairs = 0;  // The number of (video query, video key) pairs that the mask allows.
  // The number of video keys that any video query in the range sees. A key may be counted twice if
  // the mask has a sliding window or packed clips, and the range has queries from both the clean
  // and the noisy copy of a clip (teacher forcing puts both copies in the sequence).
  double keys = 0;
};

class QueryGroups {
 public:
  QueryGroups(mask::Mask video, int64_t global_tokens, int64_t group_size);

  const mask::Mask& video() const { return video_; }
  int64_t tokens() const { return tokens_; }  // Video tokens plus global tokens.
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
  // Extends `range` to whole cells. A bound that lies in the global tokens is unchanged. A cell is
  // a range of up to 8,192 tokens of one segment. To group similar queries, DSV sorts the tokens
  // within each cell, so a rank that computes any query of a cell needs the whole cell.
  TokenRange WholeCells(TokenRange range) const;

  // Takes logarithmic time, by using prefix sums, because the layout search calls it very often.
  RangeWork WorkOf(GroupRange range) const;
  // Returns the keys that any of `queries` sees, as sorted, merged ranges. Every query sees the
  // global tokens' keys. Global tokens' queries see the video's keys only if the mask hides no key.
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
