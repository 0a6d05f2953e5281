// Describes the sizes of self-attention in one context-parallel group (the ranks that split one
// clip's tokens). The sizes are used to choose a layout, which assigns heads and queries to ranks.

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
  // The number of consecutive query heads that share keys and values (grouped-query attention).
  int heads_per_key = 1;
  int head_dim = 0;
  int element_bytes = 0;
  // The number of video tokens in a typical clip. The cost model predicts times for this size.
  int64_t tokens = 0;
  // The number of video tokens in the largest clip. A layout must fit in memory at this size.
  int64_t max_tokens = tokens;
  // The attention mask of a typical sequence, which must cover exactly `tokens` tokens. If the mask
  // is absent, every query sees every key.
  std::optional<mask::Mask> video_mask;
  // The number of non-video tokens, such as text, after the video. Every query attends to them.
  int64_t global_tokens = 0;
  // The number of clips in one micro-batch.
  int clips = 1;
  // The number of queries in a query group, whose queries all attend to the same selected keys.
  int group_size = 0;
  // Whether queries are grouped by similarity, by sorting them within each cell (a range of up to
  // 8,192 tokens). A rank that computes part of a sparse head must then receive whole cells.
  bool groups_by_content = false;
  // The number of channels of each key that a rank must fetch to select the keys for its queries.
  int selection_channels = 0;
  // Whether a rank can choose its keys first and then fetch only the chosen ones. That is not
  // possible under grouped-query attention, or if choosing needs every channel of every key.
  bool may_fetch_selectively = true;
  // The limit, in bytes, on the exchanged queries, keys, values and outputs that a rank keeps from
  // one block's forward pass so that the backward pass need not fetch them again.
  double kept_row_bytes = 0;
  // The limit on how many more bytes any rank may use under a layout than under UlyssesLayout (see
  // layout.h), on the largest clip.
  double spare_bytes = std::numeric_limits<double>::infinity();

  int64_t all_tokens() const { return tokens + global_tokens; }
  QueryGroups Groups() const {
    return {video_mask ? *video_mask : mask::Mask(mask::TokenGrid{.frames = tokens}), global_tokens,
            group_size};
  }

  // Sets `video_mask` and the token counts from `video`. A mask that hides no keys is ignored.
  void SetMask(const mask::Mask& video) {
    if (video.full()) return;
    video_mask = video;
    tokens = video.tokens();
    max_tokens = std::max(max_tokens, tokens);
  }
};

}  // namespace dsv::layout
