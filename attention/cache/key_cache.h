// A key cache lets a causal model generate a video one chunk (a few consecutive frames) after
// another. A chunk's queries attend to the chunk's own keys, and to the stored keys of the earlier
// frames that the chunk may see. The output equals that of block-causal attention over the whole
// video, but no gradient reaches the stored keys.
//
// In this file, a pass is one run of the model over one chunk, such as a denoising step. A row is
// one token's key or value. A segment is a whole chunk, or a part of a chunk if later chunks see
// only some of the chunk's frames (see attention/mask/mask.h).
//
// One KeyCache serves one transformer block for one chunk. The KeyCache's buffers hold the earlier
// frames' rows followed by the chunk's own rows, so a pass has to copy only the chunk's own rows.
// The next chunk's KeyCache shares the buffers if that chunk sees every stored row. Otherwise the
// next KeyCache copies the visible rows to new buffers. The rows of earlier chunks are therefore
// never overwritten, and a chunk's backward pass can run after later chunks are generated.
//
// The cache is not split between ranks, and autograd does not record its operations.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "attention/cache/key_summary.h"
#include "attention/mask/mask.h"
#include "attention/self_attention.h"
#include "attention/sparsity/masked_attention.h"

namespace dsv::attention {

struct KeysAndValues {
  at::Tensor key;
  at::Tensor value;
};

// Each tensor is [batch, the chunk's tokens, heads, head_dim], in the order of
// sparsity::TokenOrder. RoPE has already been applied to the queries and keys.
struct ChunkInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

// This holds what a backward pass needs besides the chunk's inputs and attention's output.
struct CachedPass {
  // These are views of the stored rows of the earlier frames, as [batch, heads, rows, head_dim].
  KeysAndValues earlier;
  // The state that dense attention's backward pass needs. The list has one entry if the forward
  // pass was dense, and is empty if the forward pass was sparse.
  std::vector<sparsity::DensePiece> dense;
  // The next three fields describe the selected keys. They are empty if every head is dense.
  std::vector<sparsity::Scoring> scorings;
  std::optional<kernels::SparsePattern> pattern;
  // This holds the permutation that sorts the chunk's own keys by similarity. `pattern` has a copy
  // of the permutation, but the next pass over the chunk overwrites that copy.
  KeySummary own_order;
  at::Tensor log_sum_exp;  // This is defined only if the forward pass was sparse.

  InputGradients Backward(const ChunkInputs& inputs, const at::Tensor& output,
                          const at::Tensor& output_gradient) const;
};

struct CachedCall {
  int64_t block = 0;
  // These are the diffusion noise levels, as [batch, the chunk's segments] in row-major order. The
  // list is empty if the levels are unknown.
  std::vector<double> noise_levels;
  CallOptions options;  // `options.paired` is ignored; set `paired` below instead.
  // This may point to an earlier pass over the same noisy chunk, such as the other pass of
  // classifier-free guidance. The new pass then selects the same keys as that pass.
  const CachedPass* paired = nullptr;
  // If this is true, the pass's keys and values replace the ones that are stored for the chunk.
  bool stores = true;
};

class KeyCache {
 public:
  // `video` is the block-causal mask of the whole video, and `chunk` is the chunk's range of
  // tokens. `previous` is the same block's cache for the previous chunk, or null. After this call,
  // passes on `previous` no longer write to the buffers. `key` only supplies the sizes, dtype and
  // device. Throws c10::Error if the chunk sees earlier frames whose keys were never stored.
  KeyCache(const mask::Mask& video, TokenRange chunk, KeyCache* previous, const at::Tensor& key);

  // Returns attention's output, and fills in `pass`.
  at::Tensor Forward(SelfAttention& attention, const ChunkInputs& inputs, const CachedCall& call,
                     CachedPass& pass);

 private:
  // A pass's inputs as the kernels take them: [batch, heads, tokens, head_dim].
  struct Rows {
    at::Tensor query;
    KeysAndValues own;
    KeysAndValues visible;  // The rows of the earlier frames, followed by `own`.
  };

  // Takes from `previous` the rows and KeySummary objects that this chunk can still see.
  void Inherit(const KeyCache& previous);
  // Returns the index in the buffers of a visible token's row.
  int64_t RowOf(int64_t token) const;
  void CheckInputs(const ChunkInputs& inputs) const;
  bool Stores(const CachedCall& call) const { return call.stores && !has_next_; }
  // Writes the chunk's rows to the buffers, and returns all the visible rows.
  KeysAndValues Store(const KeysAndValues& own);
  // Returns the number of keys that each head selects, or an empty list if all heads are dense. In
  // training, `attention` also uses the pass to train the learnt projections that score keys, and
  // to measure the error of sparse attention.
  std::vector<int64_t> KeyCounts(SelfAttention& attention, const Rows& rows,
                                 const CachedCall& call) const;
  // Returns the summary of all the visible keys. `own` is the summary of the chunk's keys.
  KeySummary SummariseVisible(const sparsity::Controller& controller, const CachedCall& call,
                              const KeySummary& own);
  void Select(const sparsity::Controller& controller, const Rows& rows, const CachedCall& call,
              const std::vector<int64_t>& key_counts, CachedPass& pass);

  std::vector<TokenRange> visible_;
  std::vector<mask::Segment> earlier_;  // The earlier segments that the chunk sees.
  std::vector<mask::Segment> own_;      // The chunk's own segments.
  std::vector<mask::Mask> masks_;       // The result of Mask::ViewOf for each of `own_`.
  int64_t earlier_count_ = 0;           // The number of keys in `earlier_`.
  int64_t visible_count_ = 0;           // The number of keys in `earlier_` and `own_` together.

  // The buffers are [batch, heads, capacity, head_dim]. The three views below are made only once,
  // because the number of ATen calls limits the speed of a pass.
  KeysAndValues buffers_;
  KeysAndValues earlier_rows_;
  KeysAndValues own_rows_;
  KeysAndValues visible_rows_;
  bool has_own_keys_ = false;
  bool has_next_ = false;  // Whether the next chunk's cache has been made from this cache.

  // This maps a segment's first token to the summary of the segment's keys (see key_summary.h). A
  // sparse pass computes any missing summary. A dense pass stores keys without summarising them.
  std::map<int64_t, KeySummary> summaries_;
  // The training step in which `summaries_` was computed. Summaries depend on learnt projections,
  // so they are discarded when the step changes.
  int64_t summaries_step_ = 0;
  // `visible_summary_` concatenates the summaries of all visible segments. `own_summary_` is a view
  // of the current chunk's entries in `visible_summary_`, which each sparse pass overwrites.
  KeySummary visible_summary_;
  KeySummary own_summary_;
};

}  // namespace dsv::attention
