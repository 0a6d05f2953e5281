// A Mask says which of a video's keys each query may see. A Mask divides the video's tokens into
// segments, such as causal chunks of frames or packed clips, and lists the ranges of keys that each
// segment sees. A Mask can describe block-causal attention, sliding windows, teacher forcing and
// packed clips.
//
// Sparse attention reorders tokens, groups queries and averages keys (see
// attention/sparsity/selecting/scorer.h). All three operations stay within one segment, so that a
// hidden key cannot affect a query's output. Segments are not padded, so the last group of queries
// in a segment may be smaller than the others.

#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "attention/mask/tokens.h"

namespace dsv::mask {

// A segment is one or more consecutive frames of one clip, whose queries all see the same keys.
struct Segment {
  TokenGrid grid;
  TokenRange tokens;
  // The keys that the segment's queries see, as at most three ascending ranges with gaps between
  // them. The ranges consist of whole segments, and include this segment. The list is empty if the
  // segment has keys but no queries, as the earlier frames in a key cache do.
  std::vector<TokenRange> visible;

  int64_t VisibleKeys() const;
  int64_t Pairs() const { return tokens.size() * VisibleKeys(); }
  auto operator<=>(const Segment&) const = default;
};

// This describes causal attention within a clip. The clip is divided into chunks of frames, and
// each query sees its whole chunk and earlier frames.
struct Causality {
  // The number of frames in each chunk. The last number is repeated for the remaining chunks, and
  // the final chunk may be shorter. If the list is empty, attention is not causal and the other
  // fields must not be set.
  std::vector<int64_t> chunk_frames;
  // If this is set, a chunk sees only itself, the `window_frames` frames just before the chunk, and
  // the clip's first `sink_frames` frames.
  std::optional<int64_t> window_frames;
  int64_t sink_frames = 0;
  // If this is true, the sequence holds a clean copy of the clip and then a noisy copy. A chunk of
  // either copy sees itself and earlier frames of the clean copy.
  bool teacher_forcing = false;
};

// A Mask is immutable, and is cheap to copy.
class Mask {
 public:
  // Makes the mask of one clip in which every query sees every key.
  Mask(const TokenGrid& grid = {});
  // Makes the mask of clips that are packed end to end, where no query sees another clip. A causal
  // chunk of frames is split into several segments if some later chunk sees only some of those
  // frames. Throws std::invalid_argument if a size is out of range.
  Mask(std::span<const TokenGrid> clips, const Causality& causality);
  // Makes a mask from its segments, which are not checked. full() is false for such a mask.
  explicit Mask(std::vector<Segment> segments);

  // Returns a mask with one segment for each of `grids`. Only the segment at index `own` has
  // queries, and those queries see every segment. Key caches use this mask to generate a chunk.
  static Mask OfOneSegment(std::span<const TokenGrid> grids, int64_t own);
  // Returns a mask, like that of OfOneSegment, that has the queries of the segment at `index` and
  // only the segments that those queries see.
  Mask ViewOf(int64_t index) const;

  // The segments are in order, and cover the tokens without gaps.
  const std::vector<Segment>& segments() const { return *segments_; }
  int64_t size() const { return std::ssize(*segments_); }
  const Segment& operator[](int64_t index) const { return (*segments_)[index]; }
  int64_t tokens() const { return segments_->back().tokens.end; }
  // Returns the tokens that have queries: all tokens, unless OfOneSegment or ViewOf made the mask.
  TokenRange queries() const { return only_queries_.value_or(TokenRange{0, tokens()}); }

  // Returns whether the mask describes a single clip that is not causal. Only then may global
  // tokens (tokens outside the video, such as text) attend to the video. Every query sees the
  // global tokens, so under any other mask, global tokens that attended to the video would reveal
  // later frames or other clips to queries in the next transformer block.
  bool full() const { return full_; }

  // Returns the index of the segment that holds `token`, or size() for a token past the video.
  int64_t SegmentOf(int64_t token) const;
  std::span<const Segment> SegmentsIn(TokenRange tokens) const;
  // Returns the number of (query, key) pairs in which the query sees the key, for all queries or
  // for the given range.
  int64_t Pairs() const { return Pairs({0, tokens()}); }
  int64_t Pairs(TokenRange queries) const;
  // Returns the keys that any of `queries` sees, as ascending ranges with gaps between them.
  std::vector<TokenRange> VisibleFrom(std::span<const TokenRange> queries) const;

  bool operator==(const Mask& other) const { return std::is_eq(*this <=> other); }
  std::strong_ordering operator<=>(const Mask& other) const;

 private:
  std::shared_ptr<const std::vector<Segment>> segments_;
  std::optional<TokenRange> only_queries_;
  bool full_;
};

// Returns the union of `ranges`, as ascending, non-empty ranges with gaps between them.
std::vector<TokenRange> Merged(std::vector<TokenRange> ranges);

}  // namespace dsv::mask
