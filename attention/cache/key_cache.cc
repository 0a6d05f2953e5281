#include "attention/cache/key_cache.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <array>
#include <utility>

#include "attention/sparsity/controller.h"
#include "attention/sparsity/device.h"
#include "kernels/tensors.h"

namespace dsv::attention {
namespace {

using sparsity::Scoring;

// Converts between the callers' [batch, tokens, heads, dim] and [batch, heads, tokens, dim].
at::Tensor Swapped(const at::Tensor& rows) {
  return (rows.stride(3) == 1 ? rows : rows.contiguous()).transpose(1, 2);
}

at::Tensor Narrowed(const at::Tensor& rows, int64_t first, int64_t count) {
  return count == rows.size(2) ? rows : rows.slice(2, first, first + count);
}

KeysAndValues Narrowed(const KeysAndValues& rows, int64_t first, int64_t count) {
  return {Narrowed(rows.key, first, count), Narrowed(rows.value, first, count)};
}

KeysAndValues Concatenated(const KeysAndValues& first, const KeysAndValues& last) {
  return {sparsity::JoinTokens({first.key, last.key}),
          sparsity::JoinTokens({first.value, last.value})};
}

// Sorts one segment's queries and keys into groups of similar tokens. Clips of the batch that have
// the same input all get the same groups, computed from the first such clip.
Scoring ScoreSegment(const sparsity::Controller& controller, const CachedCall& call,
                     const mask::Segment& segment, at::Tensor query, at::Tensor key) {
  if (!call.options.same_as.empty()) {
    const at::Tensor clips = sparsity::Upload(call.options.same_as, query.device());
    query = query.index_select(0, clips);
    key = key.index_select(0, clips);
  }
  const sparsity::Scorer& scorer = controller.scorer();
  const auto heads = sparsity::HeadSet::Consecutive(call.block, 0, query.size(1));
  return scorer.Score(heads, {query}, scorer.KeyFeatures(heads, key), segment.grid,
                      controller.group_size());
}

// Returns whether a pass with these sizes can reuse the keys that `paired` selected.
bool CanShare(const CachedPass* paired, const at::Tensor& earlier_keys, int64_t rows,
              size_t segments) {
  return paired != nullptr && paired->pattern && paired->scorings.size() == segments &&
         paired->earlier.key.sizes() == earlier_keys.sizes() &&
         paired->pattern->segments.queries.back().VisibleKeys() == rows;
}

// Returns the key head that each query head reads, or an empty list if `heads` == `key_heads`.
std::vector<int64_t> KeyHeads(int64_t heads, int64_t key_heads) {
  std::vector<int64_t> of_heads(key_heads == heads ? 0 : heads);
  for (int64_t head = 0; head < std::ssize(of_heads); ++head) {
    of_heads[head] = head / (heads / key_heads);
  }
  return of_heads;
}

// Returns a copy of `pattern` in which the chunk's own keys, which start at index `earlier`, are
// ordered by the permutation in `own`.
kernels::SparsePattern WithOwnOrder(kernels::SparsePattern pattern, int64_t earlier,
                                    const KeySummary& own) {
  if (!own.order.defined()) return pattern;
  const KeySummary joined =
      Join(std::array{KeySummary{.order = pattern.key_order.slice(2, 0, earlier),
                                 .places = pattern.key_places.slice(2, 0, earlier)},
                      own});
  pattern.key_order = joined.order;
  pattern.key_places = joined.places;
  return pattern;
}

}  // namespace

KeyCache::KeyCache(const mask::Mask& video, TokenRange chunk, KeyCache* previous,
                   const at::Tensor& key)
    : visible_(video[video.SegmentOf(chunk.begin)].visible) {
  for (const TokenRange& range : visible_) {
    for (const mask::Segment& segment : video.SegmentsIn(range)) {
      const bool is_own = segment.tokens.begin >= chunk.begin;
      (is_own ? own_ : earlier_).push_back(segment);
      if (is_own) masks_.push_back(video.ViewOf(video.SegmentOf(segment.tokens.begin)));
    }
  }
  earlier_count_ = RowOf(chunk.begin);
  visible_count_ = RowOf(chunk.end);
  if (previous != nullptr && previous->has_own_keys_) {
    Inherit(*previous);
    previous->has_next_ = true;
  } else {
    TORCH_CHECK_VALUE(earlier_.empty(),
                      "the key cache lacks the previous chunk's keys; every block must make a pass "
                      "over each chunk, in order");
    int64_t capacity = 0;
    for (const mask::Segment& segment : video.segments()) {
      capacity = std::max(capacity, segment.VisibleKeys());
    }
    buffers_.key =
        Swapped(at::empty({key.size(0), capacity, key.size(2), key.size(3)}, key.options()));
    buffers_.value = at::empty_like(buffers_.key);
  }
  earlier_rows_ = Narrowed(buffers_, 0, earlier_count_);
  own_rows_ = Narrowed(buffers_, earlier_count_, chunk.size());
  visible_rows_ = Narrowed(buffers_, 0, visible_count_);
}

void KeyCache::Inherit(const KeyCache& previous) {
  summaries_step_ = previous.summaries_step_;
  for (const mask::Segment& segment : earlier_) {
    const auto found = previous.summaries_.find(segment.tokens.begin);
    if (found == previous.summaries_.end()) continue;
    KeySummary& summary = summaries_.insert(*found).first->second;
    if (!summary.tail_key.defined()) continue;
    // Copy the means, since views would keep `previous.visible_summary_` in memory.
    summary.tail_key = summary.tail_key.contiguous();
    summary.tail_value = summary.tail_value.contiguous();
  }
  if (earlier_count_ == previous.visible_count_) {
    buffers_ = previous.buffers_;
    return;
  }
  buffers_ = {at::empty_like(previous.buffers_.key), at::empty_like(previous.buffers_.value)};
  for (const TokenRange& visible : visible_) {
    const TokenRange kept = visible.Intersect({0, own_.front().tokens.begin});
    const KeysAndValues to = Narrowed(buffers_, RowOf(kept.begin), kept.size());
    const KeysAndValues from = Narrowed(previous.buffers_, previous.RowOf(kept.begin), kept.size());
    to.key.copy_(from.key);
    to.value.copy_(from.value);
  }
}

int64_t KeyCache::RowOf(int64_t token) const {
  int64_t row = 0;
  for (const TokenRange& range : visible_) row += range.Intersect({0, token}).size();
  return row;
}

void KeyCache::CheckInputs(const ChunkInputs& inputs) const {
  const at::Tensor& own = own_rows_.key;
  const auto check = [&](const char* name, const at::Tensor& rows, int64_t heads) {
    kernels::CheckTensor("the key cache", name, rows,
                         {own.size(0), own.size(2), heads, own.size(3)}, own.scalar_type(),
                         own.device());
  };
  check("query", inputs.query, inputs.query.size(2));
  check("key", inputs.key, own.size(1));
  check("value", inputs.value, own.size(1));
}

KeysAndValues KeyCache::Store(const KeysAndValues& own) {
  at::_foreach_copy_({own_rows_.key, own_rows_.value}, {own.key, own.value});
  has_own_keys_ = true;
  summaries_.erase(summaries_.lower_bound(own_.front().tokens.begin), summaries_.end());
  return visible_rows_;
}

at::Tensor KeyCache::Forward(SelfAttention& attention, const ChunkInputs& inputs,
                             const CachedCall& call, CachedPass& pass) {
  const at::NoGradGuard no_gradients;
  // A pass's kernels are so short that the CPU can hardly launch them fast enough. This guard skips
  // the bookkeeping that autograd would do for every view and copy.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  CheckInputs(inputs);
  pass = {.earlier = earlier_rows_};
  Rows rows = {Swapped(inputs.query), {Swapped(inputs.key), Swapped(inputs.value)}};
  rows.visible = Stores(call) ? Store(rows.own) : Concatenated(earlier_rows_, rows.own);
  const auto& [key, value] = rows.visible;

  const std::vector<int64_t> key_counts = KeyCounts(attention, rows, call);
  const sparsity::Controller* controller = attention.controller();
  if (!key_counts.empty()) Select(*controller, rows, call, key_counts, pass);
  if (!pass.pattern || controller->exact_forward()) {
    pass.dense = {{.queries = rows.query.size(2), .keys = {{0, visible_count_}}}};
    return Swapped(sparsity::MaskedAttention(rows.query, key, value, pass.dense));
  }
  const kernels::AttentionOutput result =
      kernels::SparseAttention(rows.query, key, value, *pass.pattern);
  pass.log_sum_exp = result.log_sum_exp;
  // Drop the mean keys and values that approximate the unselected keys, so that the backward pass
  // recomputes the means. Only recomputed means pass their gradient on to the keys and values.
  pass.pattern->tail_key = pass.pattern->tail_value = at::Tensor();
  return Swapped(result.output);
}

std::vector<int64_t> KeyCache::KeyCounts(SelfAttention& attention, const Rows& rows,
                                         const CachedCall& call) const {
  const int64_t batch = rows.query.size(0);
  std::vector<int64_t> most(rows.query.size(1));
  for (size_t index = 0; index < own_.size(); ++index) {
    Sequence sequence = {masks_[index]};
    for (int64_t clip = 0; clip < batch && !call.noise_levels.empty(); ++clip) {
      sequence.noise_levels.insert(sequence.noise_levels.end(), sequence.video.size(),
                                   call.noise_levels[clip * own_.size() + index]);
    }
    if (call.options.observed) {
      const TokenRange tokens = own_[index].tokens;
      const at::Tensor query =
          Narrowed(rows.query, RowOf(tokens.begin) - earlier_count_, tokens.size());
      attention.Observe(call.block, Swapped(query), Swapped(rows.visible.key),
                        Swapped(rows.visible.value), sequence);
    }
    // One kernel call serves the whole batch, so each head selects as many keys as the clip that
    // needs the most. Unless all heads are dense, a dense head also goes through the sparse kernel
    // and selects every key. A separate dense call would need a copy of that head's cached keys.
    for (int64_t clip = 0; clip < batch; ++clip) {
      const auto counts = attention.KeyCounts(call.block, sequence, clip, call.options);
      for (size_t head = 0; head < most.size(); ++head) {
        const bool is_dense = counts.at(head) == sparsity::kDenseHead;
        most[head] = std::max(most[head], is_dense ? visible_count_ : counts[head]);
      }
    }
  }
  if (std::ranges::count(most, visible_count_) == std::ssize(most)) most.clear();
  return most;
}

KeySummary KeyCache::SummariseVisible(const sparsity::Controller& controller,
                                      const CachedCall& call, const KeySummary& own) {
  if (earlier_.empty()) return own;
  if (visible_summary_.features.defined()) {
    Overwrite(own_summary_, own, earlier_count_);
    return visible_summary_;
  }
  std::vector<KeySummary> parts;
  for (const mask::Segment& segment : earlier_) {
    KeySummary& summary = summaries_[segment.tokens.begin];
    if (!summary.features.defined()) {
      const auto [key, value] =
          Narrowed(buffers_, RowOf(segment.tokens.begin), segment.tokens.size());
      // The segment's queries were not stored. A summary of keys does not depend on the queries, so
      // any tensor of the right shape can serve as the queries.
      const at::Tensor any_query = key.narrow(1, 0, 1).expand({-1, own.features.size(1), -1, -1});
      summary = Summarise(ScoreSegment(controller, call, segment, any_query, key), key, value,
                          controller.options().tail);
    }
    parts.push_back(summary);
  }
  parts.push_back(own);
  visible_summary_ = Join(parts);
  own_summary_ = ViewOfLast(visible_summary_, own);
  return visible_summary_;
}

void KeyCache::Select(const sparsity::Controller& controller, const Rows& rows,
                      const CachedCall& call, const std::vector<int64_t>& key_counts,
                      CachedPass& pass) {
  const int64_t heads = rows.query.size(1);
  const bool shares = CanShare(call.paired, earlier_rows_.key, visible_count_, own_.size());
  const bool is_stale = std::exchange(summaries_step_, controller.step()) != controller.step();
  if (is_stale) summaries_.clear();
  // The chunk's entry in `summaries_` may be a view of `visible_summary_`. A pass that stores
  // nothing must leave that entry unchanged, so such a pass builds a new `visible_summary_`.
  if (is_stale || !Stores(call)) visible_summary_ = own_summary_ = {};
  std::vector<KeySummary> parts;
  std::vector<int64_t> counts_by_segment;
  for (const mask::Segment& segment : own_) {
    const int64_t first = RowOf(segment.tokens.begin) - earlier_count_;
    const at::Tensor query = Narrowed(rows.query, first, segment.tokens.size());
    const auto [key, value] = Narrowed(rows.own, first, segment.tokens.size());
    pass.scorings.push_back(shares ? call.paired->scorings[pass.scorings.size()]
                                   : ScoreSegment(controller, call, segment, query, key));
    parts.push_back(Summarise(pass.scorings.back(), key, value, controller.options().tail,
                              own_.size() == 1 ? own_summary_ : KeySummary()));
    if (Stores(call)) summaries_[segment.tokens.begin] = parts.back();
    counts_by_segment.insert(counts_by_segment.end(), key_counts.begin(), key_counts.end());
  }

  std::vector<int64_t> key_lengths;
  for (const mask::Segment& segment : masks_[0].segments()) {
    key_lengths.push_back(segment.tokens.size());
  }
  // In the buffers, the sliding window directly follows the sink (the video's first frames). The
  // window and the sink still count as separate spans (ranges of keys), so that the same keys are
  // selected as in block-causal attention over the whole video.
  std::vector<kernels::Span> spans;
  spans.reserve(visible_.size());
  for (const TokenRange& range : visible_) spans.push_back({RowOf(range.begin), RowOf(range.end)});
  const KeySummary own = Join(parts);
  const KeySummary keys = SummariseVisible(controller, call, own);
  pass.own_order = {.order = own.order, .places = own.places};
  kernels::SparsePattern& pattern = pass.pattern.emplace(
      shares ? *call.paired->pattern
             : sparsity::SelectPattern(
                   JoinScorings(pass.scorings, keys, std::move(key_lengths), spans), {},
                   std::move(counts_by_segment), controller.Geometry(visible_count_)));
  pattern.key_order = keys.order;
  pattern.key_places = keys.places;
  pattern.tail_gains =
      controller.tail_fit().Gains(sparsity::HeadSet::Consecutive(call.block, 0, heads),
                                  rows.query.size(0), std::ssize(own_), call.noise_levels);
  pattern.key_heads = KeyHeads(heads, rows.own.key.size(1));
  if (controller.exact_forward()) return;
  pattern.tail_key = keys.tail_key;
  pattern.tail_value = keys.tail_value;
}

InputGradients CachedPass::Backward(const ChunkInputs& inputs, const at::Tensor& output,
                                    const at::Tensor& output_gradient) const {
  const at::NoGradGuard no_gradients;
  // A later pass over the chunk may have overwritten the chunk's own rows in the buffers, so those
  // rows are taken from `inputs`.
  const auto [key, value] = Concatenated(earlier, {Swapped(inputs.key), Swapped(inputs.value)});
  const int64_t first_own = earlier.key.size(2);
  const at::Tensor query = Swapped(inputs.query);
  const at::Tensor upstream = Swapped(output_gradient);
  kernels::AttentionGradients gradients;
  if (pattern) {
    const kernels::SparsePattern own = WithOwnOrder(*pattern, first_own, own_order);
    // A sparse backward pass needs the results of a sparse forward pass. If the forward pass was
    // dense (the option `exact_forward`), the sparse forward pass runs here.
    const kernels::AttentionOutput forward =
        log_sum_exp.defined() ? kernels::AttentionOutput{Swapped(output), log_sum_exp}
                              : kernels::SparseAttention(query, key, value, own);
    gradients = kernels::SparseAttentionBackward(upstream, query, key, value, own, forward);
  } else {
    gradients =
        sparsity::MaskedAttentionBackward(upstream, query, key, value, Swapped(output), dense);
  }
  return {Swapped(gradients.query), Swapped(gradients.key).slice(1, first_own),
          Swapped(gradients.value).slice(1, first_own)};
}

}  // namespace dsv::attention
