#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "attention/mask/mask.h"
#include "attention/sparsity/selecting/token_order.h"

namespace dsv::attention {

// Describes the tokens of each entry of a batch. The video's tokens come first, in the order that
// sparsity::TokenOrder gives. Any global tokens, such as text, follow them, and every query attends
// to the global tokens. The context-parallel ranks split both kinds of token between them.
struct Sequence {
  // The attention mask. The mask splits the video into segments, which are ranges of tokens whose
  // queries all see the same keys. Assign a TokenGrid to let every query see every key.
  mask::Mask video;
  // The number of global tokens. A global token's query attends to every key if the mask `video`
  // hides nothing, and otherwise only to the global tokens' keys.
  int64_t global_tokens = 0;
  // Marks each global token as real (true) or as padding (false), which no query attends to. The
  // tensor is bool [batch, global_tokens] on the device, and is the same on every rank. The tensor
  // may be undefined if there is no padding.
  at::Tensor global_mask;
  // The diffusion noise levels, from 0 (clean) to 1 (pure noise), as [batch, segments] in row-major
  // order. The number of keys that a segment's queries select can depend on that segment's level.
  // The list is empty if the levels are unknown.
  std::vector<double> noise_levels;

  int64_t tokens() const { return video.tokens() + global_tokens; }
};

}  // namespace dsv::attention
