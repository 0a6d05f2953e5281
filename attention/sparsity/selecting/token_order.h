// DSV reorders a clip's tokens so that consecutive tokens are close together in time and space.
// This file defines that order. A token's place is its index in the new order.

#pragma once

#include <ATen/core/Tensor.h>

#include "attention/mask/mask.h"
#include "attention/sparsity/token_range.h"

namespace dsv::sparsity {

// Returns int64 [tokens] on the CPU. Element i is the row-major (frame, row, column) index of the
// token at place i. For n = 16, 32, 64, 128 or 256, places k * n to (k + 1) * n - 1 form a compact
// region of the video, so groups of n queries can share keys. Nothing is padded. Each call sorts
// the tokens, so callers should cache the result.
at::Tensor TokenOrder(const TokenGrid& grid);

// Returns the token order for a video with an attention mask. Each of the mask's segments (a range
// of frames whose queries all see the same keys) is ordered separately.
at::Tensor TokenOrder(const mask::Mask& video);

// Returns int64 [tokens, 3] on the CPU: the frame, row and column of the token at each place.
at::Tensor TokenPositions(const TokenGrid& grid);

}  // namespace dsv::sparsity
