// The sizes of the self-attention that one context-parallel group runs. A context-parallel group is
// the set of ranks that split one clip's tokens between them.

#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "attention/layout/query_groups.h"

namespace dsv::layout {

struct AttentionShape {
  int blocks = 0;
  int heads = 0;
  // Under grouped-query attention, this number of consecutive heads share their keys and values.
  int heads_per_key = 1;
  int head_dim = 0;
  int element_bytes = 0;
  // The number of video tokens in a typical clip. Time is priced at this size.
  int64_t tokens = 0;
  // The number of video tokens in the largest clip. A layout must fit in memory at this size.
  int64_t max_tokens = tokens;
  // This says which keys each query of a typical sequence sees, and covers exactly `tokens`. If it
  // is absent, every query sees every key.
  std::optional<mask::Mask> video_mask;
  // The number of tokens, such as text, that follow the video's. Every query attends to them.
  int64_t global_tokens = 0;
  // The number of clips in one micro-batch.
  int clips = 1;
  // The number of queries that share one list of keys.
  int group_size = 0;
  // Whether similar queries are grouped together, by sorting them inside each cell (a fixed run of
  // tokens). A rank that computes part of a sparse head must then receive whole cells.
  bool groups_by_content = false;
  // The number of channels of each remote key that a rank needs in order to select keys.
  int selection_channels = 0;
  // Whether a rank can select keys first and then fetch only those. It cannot if selection needs
  // every channel of the keys, or under grouped-query attention.
  bool may_fetch_selectively = true;
  // The memory in which a rank may keep the queries, keys, values and outputs that one block
  // exchanged with other ranks, until the backward pass.
  double kept_row_bytes = 0;
  // The extra memory that a layout may need on any rank for the largest clip, compared with
  // UlyssesLayout (see layout.h).
  double spare_bytes = std::numeric_limits<double>::infinity();

  int64_t all_tokens() const { return tokens + global_tokens; }
  QueryGroups Groups() const {
    return {video_mask ? *video_mask : mask::Mask(mask::TokenGrid{.frames = tokens}), global_tokens,
            group_size};
  }

  // Makes a sequence with this mask the typical one, unless the mask hides nothing.
  void SetMask(const mask::Mask& video) {
    if (video.full()) return;
    video_mask = video;
    tokens = video.tokens();
    max_tokens = std::max(max_tokens, tokens);
  }
};

}  // namespace dsv::layout
