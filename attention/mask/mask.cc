#include "attention/mask/mask.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace dsv::mask {
namespace {

// Chunk's ranges are indices of frames within the clip, and not of tokens. Under teacher forcing,
// the noisy copy's frames follow the clean copy's.
struct Chunk {
  TokenRange frames;
  std::vector<TokenRange> visible;
};

void CheckAtLeast(const char* name, int64_t value, int64_t least) {
  if (value >= least) return;
  throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) +
                              "; it must be at least " + std::to_string(least));
}

void Check(std::span<const TokenGrid> clips, const Causality& causality) {
  CheckAtLeast("the number of clips", std::ssize(clips), 1);
  for (const TokenGrid& grid : clips) {
    CheckAtLeast("a grid's shortest side", std::min({grid.frames, grid.height, grid.width}), 1);
  }
  for (const int64_t frames : causality.chunk_frames) CheckAtLeast("chunk_frames", frames, 1);
  CheckAtLeast("window_frames", causality.window_frames.value_or(0), 0);
  CheckAtLeast("sink_frames", causality.sink_frames, 0);
  if (causality.chunk_frames.empty() &&
      (causality.window_frames || causality.sink_frames > 0 || causality.teacher_forcing)) {
    throw std::invalid_argument("window_frames, sink_frames and teacher_forcing need chunk_frames");
  }
}

std::vector<Chunk> ChunksOf(int64_t frames, const Causality& causality) {
  const std::vector<int64_t>& sizes = causality.chunk_frames;
  std::vector<Chunk> chunks;
  for (int64_t copy = 0; copy < (causality.teacher_forcing ? 2 : 1); ++copy) {
    size_t index = 0;
    for (int64_t begin = 0; begin < frames; ++index) {
      const int64_t size = sizes.empty() ? frames : sizes[std::min(index, sizes.size() - 1)];
      const int64_t end = begin + std::min(size, frames - begin);
      const TokenRange own = {copy * frames + begin, copy * frames + end};
      const TokenRange sink = {0, std::min(causality.sink_frames, begin)};
      const TokenRange window = {begin - std::min(causality.window_frames.value_or(begin), begin),
                                 begin};
      chunks.push_back({own, Merged({sink, window, own})});
      begin = end;
    }
  }
  return chunks;
}

void AddClip(const TokenGrid& grid, const Causality& causality, std::vector<Segment>& segments) {
  const int64_t first_token = segments.empty() ? 0 : segments.back().tokens.end;
  const auto in_tokens = [&](TokenRange frames) {
    const int64_t frame = grid.height * grid.width;
    return TokenRange{first_token + frames.begin * frame, first_token + frames.end * frame};
  };
  const std::vector<Chunk> chunks = ChunksOf(grid.frames, causality);
  std::set<int64_t> cuts;
  for (const Chunk& chunk : chunks) {
    for (const TokenRange& range : chunk.visible) cuts.insert({range.begin, range.end});
  }
  for (Chunk chunk : chunks) {
    std::ranges::transform(chunk.visible, chunk.visible.begin(), in_tokens);
    for (int64_t begin = chunk.frames.begin; begin < chunk.frames.end;) {
      const int64_t end = *cuts.upper_bound(begin);
      segments.push_back(
          {{end - begin, grid.height, grid.width}, in_tokens({begin, end}), chunk.visible});
      begin = end;
    }
  }
}

}  // namespace

int64_t Segment::VisibleKeys() const {
  int64_t keys = 0;
  for (const TokenRange& range : visible) keys += range.size();
  return keys;
}

Mask::Mask(const TokenGrid& grid) : Mask(std::span(&grid, 1), {}) {}

Mask::Mask(std::span<const TokenGrid> clips, const Causality& causality)
    : full_(clips.size() == 1 && causality.chunk_frames.empty()) {
  Check(clips, causality);
  std::vector<Segment> segments;
  for (const TokenGrid& grid : clips) AddClip(grid, causality, segments);
  segments_ = std::make_shared<const std::vector<Segment>>(std::move(segments));
}

Mask Mask::OfOneSegment(std::span<const TokenGrid> grids, int64_t own) {
  Mask mask(grids, {});
  std::vector<Segment> segments = mask.segments();
  for (Segment& segment : segments) segment.visible.clear();
  segments.at(own).visible = {{0, mask.tokens()}};
  mask.only_queries_ = segments[own].tokens;
  mask.segments_ = std::make_shared<const std::vector<Segment>>(std::move(segments));
  mask.full_ = false;
  return mask;
}

Mask Mask::ViewOf(int64_t index) const {
  const Segment& viewer = (*this)[index];
  std::vector<TokenGrid> grids;
  int64_t own = 0;
  for (const TokenRange& range : viewer.visible) {
    for (const Segment& segment : SegmentsIn(range)) {
      if (segment.tokens == viewer.tokens) own = std::ssize(grids);
      grids.push_back(segment.grid);
    }
  }
  return OfOneSegment(grids, own);
}

Mask::Mask(std::vector<Segment> segments)
    : segments_(std::make_shared<const std::vector<Segment>>(std::move(segments))), full_(false) {}

int64_t Mask::SegmentOf(int64_t token) const {
  const auto is_before = [&](const Segment& segment) { return segment.tokens.end <= token; };
  return std::ranges::partition_point(segments(), is_before) - segments().begin();
}

std::span<const Segment> Mask::SegmentsIn(TokenRange tokens) const {
  if (tokens.size() <= 0) return {};
  const int64_t first = SegmentOf(tokens.begin);
  return std::span(segments())
      .subspan(first, std::min(size(), SegmentOf(tokens.end - 1) + 1) - first);
}

int64_t Mask::Pairs(TokenRange queries) const {
  int64_t pairs = 0;
  for (const Segment& segment : SegmentsIn(queries)) {
    pairs += segment.tokens.Intersect(queries).size() * segment.VisibleKeys();
  }
  return pairs;
}

std::vector<TokenRange> Mask::VisibleFrom(std::span<const TokenRange> queries) const {
  std::vector<TokenRange> keys;
  for (const TokenRange& range : queries) {
    for (const Segment& segment : SegmentsIn(range)) {
      keys.insert(keys.end(), segment.visible.begin(), segment.visible.end());
    }
  }
  return Merged(std::move(keys));
}

std::strong_ordering Mask::operator<=>(const Mask& other) const {
  if (segments_ == other.segments_) return std::strong_ordering::equal;
  return full_ != other.full_ ? full_ <=> other.full_ : segments() <=> other.segments();
}

std::vector<TokenRange> Merged(std::vector<TokenRange> ranges) {
  std::ranges::sort(ranges);
  std::vector<TokenRange> merged;
  for (const TokenRange& range : ranges) {
    if (range.size() <= 0) continue;
    if (merged.empty() || merged.back().end < range.begin) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

}  // namespace dsv::mask
