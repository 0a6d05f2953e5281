// A key cache lets a causal model generate a video one chunk (a few consecutive frames) after
// another. A chunk's queries attend to its own keys, and to the stored keys of the earlier frames
// that it may see. The result is that of a block-causal forward pass over the whole video, except
// that no gradient reaches stored keys. A chunk consists of one or more segments; see
// attention/mask/mask.h. Below, a pass is one run of the model over one chunk, such as a denoising
// step, and a row is one token's entry in a buffer.
//
// A KeyCache serves one block for one chunk, and the next chunk's cache is made from it. One buffer
// holds the earlier keys and then the chunk's own, so a pass copies only the chunk's own keys. The
// next chunk shares the buffer, unless some keys leave its sliding window; in that case it copies
// the remaining keys to a new buffer. The rows of earlier chunks are thus never overwritten, and a
// backward pass may run after generation has moved on to later chunks.
//
// What sparse attention derives from the stored keys is computed once and reused; see
// key_summary.h. Everything runs on this rank alone. Tensors are [batch, the chunk's tokens, heads,
// head_dim], after RoPE and in the order that sparsity::TokenOrder gives. Autograd records none of
// this.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "attention/cache/key_summary.h"
#include "attention/mask/mask.h"
#include "attention/self_attention.h"
#include "attention/sparsity/masked_attention.h"

namespace dsv::attention {

struct ChunkInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

// This holds what a backward pass needs besides the chunk's inputs and its output.
struct CachedPass {
  // These are views of the stored rows.
  at::Tensor earlier_keys;
  at::Tensor earlier_values;
  // This has one entry if the forward pass was dense, and none if it was sparse.
  std::vector<sparsity::DensePiece> dense;
  // The remaining fields are set unless every head is dense. `log_sum_exp` is set only if the
  // forward pass was sparse.
  std::vector<sparsity::Scoring> scorings;
  std::optional<kernels::SparsePattern> pattern;
  // This has the order of the chunk's own keys, since later passes overwrite it in `pattern`.
  KeySummary own_order;
  at::Tensor log_sum_exp;

  // Returns `inputs` with a copy of the earlier keys and values before the chunk's own.
  ChunkInputs WithEarlier(const ChunkInputs& inputs) const;
  InputGradients Backward(const ChunkInputs& inputs, const at::Tensor& output,
                          const at::Tensor& output_gradient) const;
};

struct CachedCall {
  int64_t block = 0;
  // This is [batch, the chunk's segments] in row-major order, or empty if the levels are unknown.
  std::vector<double> noise_levels;
  CallOptions options;  // Its `paired` is not read.
  // If this is set, it is an earlier pass over the same noisy chunk. The new pass reuses its query
  // groups and selected keys.
  const CachedPass* paired = nullptr;
  // Whether later chunks will see this pass's keys, unless another pass replaces them.
  bool stores = true;
};

class KeyCache {
 public:
  // `video` is the block-causal mask of the whole video, and `chunk` is a range of its tokens.
  // `previous` is the same block's cache for the chunk before, or null. `key` gives the sizes and
  // the type. Throws c10::Error if keys that the chunk sees were never stored.
  KeyCache(const mask::Mask& video, TokenRange chunk, const KeyCache* previous,
           const at::Tensor& key);

  // Returns the output, and fills in `pass`.
  at::Tensor Forward(SelfAttention& attention, const ChunkInputs& inputs, const CachedCall& call,
                     CachedPass& pass);

  // After this, passes store nothing. Call it before the next chunk's cache is made.
  void Seal() { sealed_ = true; }

 private:
  // Takes from the previous chunk's cache the keys that this chunk can still see.
  void Inherit(const KeyCache& previous);
  // Returns the row of the buffers that holds a visible token.
  int64_t RowOf(int64_t token) const;
  void CheckInputs(const ChunkInputs& inputs) const;
  // Writes the chunk's keys and values to the buffers, and returns the inputs with all visible
  // ones.
  ChunkInputs Store(const ChunkInputs& inputs);
  // Lets the predictors (the learnt projections that score keys) learn from the call. Returns the
  // number of keys that each head selects, or an empty list if all heads are dense.
  std::vector<int64_t> Dispatch(SelfAttention& attention, const ChunkInputs& all,
                                const CachedCall& call) const;
  // Returns the summary of all the visible keys, given that of the chunk's own. The next pass
  // overwrites the chunk's part of it.
  KeySummary SummariseVisible(const sparsity::Controller& controller, const CachedCall& call,
                              const KeySummary& own);
  void Select(const sparsity::Controller& controller, const ChunkInputs& inputs,
              const CachedCall& call, std::vector<int64_t> key_counts, CachedPass& pass);

  std::vector<TokenRange> visible_;
  // `earlier_` has the earlier segments that the chunk sees, and `own_` has the chunk's own
  // segments.
  std::vector<mask::Segment> earlier_;
  std::vector<mask::Segment> own_;
  // Each of the chunk's own segments has a Mask::ViewOf here.
  std::vector<mask::Mask> views_;
  int64_t earlier_rows_ = 0;
  int64_t rows_ = 0;

  // These are [batch, capacity, heads, head_dim].
  at::Tensor keys_;
  at::Tensor values_;
  bool has_own_keys_ = false;
  bool sealed_ = false;

  // This maps a segment's first token to the summary of its keys. A dense pass makes no summaries,
  // and the predictors change between training steps. So a sparse pass computes any summary that is
  // missing or was made in another step.
  std::map<int64_t, KeySummary> summaries_;
  KeySummary visible_summary_;
  int64_t summaries_step_ = 0;
};

}  // namespace dsv::attention
