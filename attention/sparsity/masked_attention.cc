#include "attention/sparsity/masked_attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <utility>

namespace dsv::sparsity {
namespace {

// Returns a view of a range of tokens. A mask with many chunks of frames can need hundreds of these
// views in each transformer block, so Slice makes only one ATen call, to save CPU time.
at::Tensor Slice(const at::Tensor& rows, TokenRange range) {
  if (range.size() == rows.size(2)) return rows;
  TORCH_INTERNAL_ASSERT(range.begin >= 0 && range.end <= rows.size(2));
  // cuDNN builds a new execution plan, which is slow, for each new set of strides, even if only the
  // unused batch stride of a batch of one differs. So that stride is computed from the range's
  // length alone, and a clip reuses one plan whichever other clips are packed with it.
  const int64_t of_clips = rows.size(0) == 1 ? range.size() * rows.stride(2) : rows.stride(0);
  return rows.as_strided({rows.size(0), rows.size(1), range.size(), rows.size(3)},
                         {of_clips, rows.stride(1), rows.stride(2), rows.stride(3)},
                         rows.storage_offset() + range.begin * rows.stride(2));
}

// For grouped-query attention, merges the query heads that share a key head into one head with more
// queries. Any dense kernel can then run without copying the keys, and the kernel itself sums the
// keys' gradient over the merged heads.
at::Tensor Folded(const at::Tensor& rows, int64_t key_heads) {
  if (rows.size(1) == key_heads) return rows;
  return rows.unflatten(1, {key_heads, -1}).permute({0, 3, 2, 1, 4}).flatten(1, 2).transpose(1, 2);
}

at::Tensor Unfolded(const at::Tensor& rows, int64_t heads) {
  if (rows.size(1) == heads) return rows;
  return rows.unflatten(2, {-1, heads / rows.size(1)})
      .permute({0, 2, 1, 3, 4})
      .flatten(2, 3)
      .transpose(1, 2);
}

// The backward pass of TokensIn: adds the rows of `gradient` to the tokens of `sums` in `ranges`.
void AddTo(const at::Tensor& sums, std::span<const TokenRange> ranges, const at::Tensor& gradient) {
  int64_t row = 0;
  for (const TokenRange& range : ranges) {
    Slice(sums, range).add_(Slice(gradient, {row, row + range.size()}));
    row += range.size();
  }
}

// Returns zeros in at least fp32. Under a causal mask, an early key's gradient is a sum over every
// later chunk of frames, and a 16-bit sum would lose too much precision.
at::Tensor WideZeros(const at::Tensor& like) {
  const at::TensorOptions wide = like.options().dtype(at::toOpMathType(like.scalar_type()));
  return at::zeros(like.transpose(1, 2).sizes(), wide).transpose(1, 2);
}

}  // namespace

std::vector<DensePiece> CutIntoPieces(const mask::Mask& video, int64_t global_tokens,
                                      std::span<const TokenRange> held,
                                      const at::Tensor& key_bias) {
  const TokenRange global = {video.tokens(), video.tokens() + global_tokens};
  std::vector<DensePiece> pieces;
  const auto add = [&](TokenRange queries, std::vector<TokenRange> keys) {
    if (queries.size() == 0) return;
    keys.push_back(global);
    keys = mask::Merged(std::move(keys));
    if (pieces.empty() || pieces.back().keys != keys) {
      pieces.push_back({.keys = std::move(keys), .state = {.key_bias = key_bias}});
    }
    pieces.back().queries += queries.size();
  };
  for (const TokenRange& range : held) {
    for (const mask::Segment& segment : video.SegmentsIn(range)) {
      add(segment.tokens.Intersect(range), segment.visible);
    }
    add(global.Intersect(range), {{0, video.full() ? video.tokens() : 0}});
  }
  return pieces;
}

at::Tensor MaskedAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           std::vector<DensePiece>& pieces) {
  std::vector<at::Tensor> outputs;
  TokenRange rows;
  for (DensePiece& piece : pieces) {
    rows = {rows.end, rows.end + piece.queries};
    const at::Tensor output =
        DenseAttention(Folded(Slice(query, rows), key.size(1)), TokensIn(key, piece.keys),
                       TokensIn(value, piece.keys), piece.state);
    outputs.push_back(Unfolded(output, query.size(1)));
  }
  return JoinTokens(std::move(outputs));
}

kernels::AttentionGradients MaskedAttentionBackward(const at::Tensor& output_gradient,
                                                    const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value,
                                                    const at::Tensor& output,
                                                    std::span<const DensePiece> pieces,
                                                    kernels::AttentionGradients sums) {
  std::vector<at::Tensor> of_queries;
  TokenRange rows;
  for (const DensePiece& piece : pieces) {
    rows = {rows.end, rows.end + piece.queries};
    const auto own = [&](const at::Tensor& all) { return Folded(Slice(all, rows), key.size(1)); };
    kernels::AttentionGradients part =
        DenseAttentionBackward(own(output_gradient), own(query), TokensIn(key, piece.keys),
                               TokensIn(value, piece.keys), own(output), piece.state);
    part.query = Unfolded(part.query, query.size(1));
    if (!sums.key.defined()) {
      if (pieces.size() == 1 && part.key.size(2) == key.size(2)) return part;
      sums = {.key = WideZeros(key), .value = WideZeros(value)};
    }
    of_queries.push_back(part.query);
    AddTo(sums.key, piece.keys, part.key);
    AddTo(sums.value, piece.keys, part.value);
  }
  return {JoinTokens(std::move(of_queries)), sums.key.to(key.scalar_type()),
          sums.value.to(value.scalar_type())};
}

at::Tensor TokensIn(const at::Tensor& rows, std::span<const TokenRange> ranges) {
  std::vector<at::Tensor> parts;
  for (const TokenRange& range : ranges) parts.push_back(Slice(rows, range));
  return JoinTokens(std::move(parts));
}

at::Tensor JoinTokens(std::vector<at::Tensor> parts) {
  if (parts.size() == 1) return parts[0];
  for (at::Tensor& part : parts) part = part.transpose(1, 2);
  return at::cat(parts, 1).transpose(1, 2);
}

}  // namespace dsv::sparsity
