#include "attention/layout/query_groups.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/runs.h"

namespace dsv::layout {

using kernels::CeilDiv;

QueryGroups::QueryGroups(mask::Mask video, int64_t global_tokens, int64_t group_size)
    : video_(std::move(video)), tokens_(video_.tokens() + global_tokens), group_size_(group_size) {
  Start next;
  std::span<const TokenRange> seen_before;
  for (const mask::Segment& segment : video_.segments()) {
    next.pairs_per_query = static_cast<double>(segment.VisibleKeys());
    // Without an attention mask `work_per_group` is exactly 1, so that an even split of the work
    // gives each rank the tokens that it holds outside attention (see ShardTokens in layout.h).
    next.work_per_group = next.pairs_per_query / static_cast<double>(video_.tokens());
    for (const TokenRange& keys : segment.visible) {
      next.new_keys += keys.size() - CountTokens(seen_before, keys);
      next.keys_end = std::max<double>(next.keys_end, keys.end);
    }
    seen_before = segment.visible;
    starts_.push_back(next);
    const int64_t end = segment.tokens.end == video_.tokens() ? tokens_ : segment.tokens.end;
    const int64_t groups = CeilDiv(end - next.token, group_size);
    next.group += groups;
    next.token = end;
    next.work += groups * next.work_per_group;
    next.pairs += segment.tokens.size() * next.pairs_per_query;
  }
  starts_.push_back(next);
}

template <typename Number>
const QueryGroups::Start& QueryGroups::SegmentAt(Number Start::* total, Number value) const {
  return std::ranges::upper_bound(starts_.begin() + 1, starts_.end() - 1, value, {}, total)[-1];
}

int64_t QueryGroups::GroupAt(double fraction) const {
  const double work = fraction * starts_.back().work;
  const Start& start = SegmentAt(&Start::work, work);
  return start.group + std::llround((work - start.work) / start.work_per_group);
}

double QueryGroups::FractionAt(int64_t group) const {
  if (group == count()) return 1;
  const Start& start = SegmentAt(&Start::group, group);
  return (start.work + (group - start.group) * start.work_per_group) / starts_.back().work;
}

int64_t QueryGroups::TokenAt(int64_t group) const {
  const Start& start = SegmentAt(&Start::group, group);
  return std::min(start.token + (group - start.group) * group_size_, tokens_);
}

int64_t QueryGroups::GroupsBefore(int64_t token) const {
  const Start& start = SegmentAt(&Start::token, token);
  return start.group + CeilDiv(token - start.token, group_size_);
}

TokenRange QueryGroups::WholeCells(TokenRange range) const {
  using kernels::kCell;
  if (range.begin < video_.tokens()) {
    range.begin -= (range.begin - SegmentAt(&Start::token, range.begin).token) % kCell;
  }
  if (range.end < video_.tokens()) {
    const TokenRange segment = video_[video_.SegmentOf(range.end)].tokens;
    range.end =
        std::min(segment.begin + CeilDiv(range.end - segment.begin, kCell) * kCell, segment.end);
  }
  return range;
}

RangeWork QueryGroups::WorkOf(GroupRange range) const {
  if (range.size() == 0) return {};
  const Start& first = SegmentAt(&Start::group, range.begin);
  const Start& last = SegmentAt(&Start::group, range.end - 1);
  const TokenRange tokens = {
      first.token + (range.begin - first.group) * group_size_,
      std::min(last.token + (range.end - last.group) * group_size_, (&last + 1)->token)};
  const TokenRange video = tokens.Intersect({0, video_.tokens()});
  const auto queries = static_cast<double>(video.size());
  const double global_queries = static_cast<double>(tokens.size()) - queries;
  if (queries == 0) return {.global_queries = global_queries};
  return {queries, global_queries,
          last.pairs + (video.end - last.token) * last.pairs_per_query - first.pairs -
              (video.begin - first.token) * first.pairs_per_query,
          std::min(first.pairs_per_query + last.new_keys - first.new_keys, last.keys_end)};
}

std::vector<TokenRange> QueryGroups::VisibleFrom(std::span<const TokenRange> queries) const {
  if (video_.full()) return {{0, tokens_}};
  std::vector<TokenRange> keys = video_.VisibleFrom(queries);
  keys.push_back({video_.tokens(), tokens_});
  return mask::Merged(std::move(keys));
}

}  // namespace dsv::layout
