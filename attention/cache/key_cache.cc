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

// The kernels take [batch, heads, tokens, dim], and callers use [batch, tokens, heads, dim].
at::Tensor Swapped(const at::Tensor& rows) {
  return (rows.stride(3) == 1 ? rows : rows.contiguous()).transpose(1, 2);
}

at::Tensor Rows(const at::Tensor& rows, int64_t first, const mask::Segment& segment) {
  if (segment.tokens.size() == rows.size(1)) return rows;
  return rows.slice(1, first, first + segment.tokens.size());
}

// Groups one segment's queries and keys. Clips of a batch that have the same input all take the
// groups of the first such clip.
Scoring ScoreSegment(const sparsity::Controller& controller, const CachedCall& call,
                     const mask::Segment& segment, at::Tensor query, at::Tensor key) {
  if (!call.options.same_as.empty()) {
    const at::Tensor clips = sparsity::Upload(call.options.same_as, query.device());
    query = query.index_select(0, clips);
    key = key.index_select(0, clips);
  }
  const sparsity::Scorer& scorer = controller.scorer();
  const auto heads = sparsity::HeadSet::Consecutive(call.block, 0, query.size(2));
  return scorer.Score(heads, {Swapped(query)}, scorer.KeyFeatures(heads, Swapped(key)),
                      segment.grid, controller.group_size());
}

// Returns whether an earlier pass's selection suits a pass with these sizes.
bool CanShare(const CachedPass* paired, const at::Tensor& earlier_keys, int64_t rows,
              size_t segments) {
  return paired != nullptr && paired->pattern && paired->scorings.size() == segments &&
         paired->earlier_keys.sizes() == earlier_keys.sizes() &&
         paired->pattern->segments.queries.back().VisibleKeys() == rows;
}

std::vector<int64_t> KeyHeads(int64_t heads, int64_t key_heads) {
  std::vector<int64_t> of_heads(key_heads == heads ? 0 : heads);
  for (int64_t head = 0; head < std::ssize(of_heads); ++head) {
    of_heads[head] = head / (heads / key_heads);
  }
  return of_heads;
}

// Returns `pattern` with the order of all but its first `earlier` keys taken from `own`.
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

KeyCache::KeyCache(const mask::Mask& video, TokenRange chunk, const KeyCache* previous,
                   const at::Tensor& key)
    : visible_(video[video.SegmentOf(chunk.begin)].visible) {
  for (const TokenRange& range : visible_) {
    for (const mask::Segment& segment : video.SegmentsIn(range)) {
      const bool is_own = segment.tokens.begin >= chunk.begin;
      (is_own ? own_ : earlier_).push_back(segment);
      if (is_own) views_.push_back(video.ViewOf(video.SegmentOf(segment.tokens.begin)));
    }
  }
  earlier_rows_ = RowOf(chunk.begin);
  rows_ = RowOf(chunk.end);
  if (previous != nullptr && previous->has_own_keys_) {
    Inherit(*previous);
    return;
  }
  TORCH_CHECK_VALUE(earlier_.empty(),
                    "the key cache lacks the previous chunk's keys; every block must make a pass "
                    "over a chunk before the cache moves on");
  int64_t capacity = 0;
  for (const mask::Segment& segment : video.segments()) {
    capacity = std::max(capacity, segment.VisibleKeys());
  }
  keys_ = at::empty({key.size(0), capacity, key.size(2), key.size(3)}, key.options());
  values_ = at::empty_like(keys_);
}

void KeyCache::Inherit(const KeyCache& previous) {
  summaries_step_ = previous.summaries_step_;
  for (const mask::Segment& segment : earlier_) {
    const auto found = previous.summaries_.find(segment.tokens.begin);
    if (found != previous.summaries_.end()) summaries_.insert(*found);
  }
  const bool keeps_all = earlier_rows_ == previous.rows_;
  keys_ = keeps_all ? previous.keys_ : at::empty_like(previous.keys_);
  values_ = keeps_all ? previous.values_ : at::empty_like(previous.values_);
  if (keeps_all) return;
  for (const TokenRange& visible : visible_) {
    const TokenRange kept = visible.Intersect({0, own_.front().tokens.begin});
    const auto copy = [&](const at::Tensor& to, const at::Tensor& from) {
      to.narrow(1, RowOf(kept.begin), kept.size())
          .copy_(from.narrow(1, previous.RowOf(kept.begin), kept.size()));
    };
    copy(keys_, previous.keys_);
    copy(values_, previous.values_);
  }
}

int64_t KeyCache::RowOf(int64_t token) const {
  int64_t row = 0;
  for (const TokenRange& range : visible_) row += range.Intersect({0, token}).size();
  return row;
}

void KeyCache::CheckInputs(const ChunkInputs& inputs) const {
  const auto check = [&](const char* name, const at::Tensor& rows, int64_t heads) {
    kernels::CheckTensor("the key cache", name, rows,
                         {keys_.size(0), rows_ - earlier_rows_, heads, keys_.size(3)},
                         keys_.scalar_type(), keys_.device());
  };
  check("query", inputs.query, inputs.query.size(2));
  check("key", inputs.key, keys_.size(2));
  check("value", inputs.value, keys_.size(2));
}

ChunkInputs KeyCache::Store(const ChunkInputs& inputs) {
  at::_foreach_copy_({keys_.slice(1, earlier_rows_, rows_), values_.slice(1, earlier_rows_, rows_)},
                     {inputs.key, inputs.value});
  has_own_keys_ = true;
  summaries_.erase(summaries_.lower_bound(own_.front().tokens.begin), summaries_.end());
  return {inputs.query, keys_.slice(1, 0, rows_), values_.slice(1, 0, rows_)};
}

at::Tensor KeyCache::Forward(SelfAttention& attention, const ChunkInputs& inputs,
                             const CachedCall& call, CachedPass& pass) {
  const at::NoGradGuard no_gradients;
  // The kernels of a pass are so short that the host can hardly launch them in time. This spares it
  // autograd's bookkeeping for every view and copy.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  CheckInputs(inputs);
  pass = {.earlier_keys = keys_.slice(1, 0, earlier_rows_),
          .earlier_values = values_.slice(1, 0, earlier_rows_)};
  const ChunkInputs all = call.stores && !sealed_ ? Store(inputs) : pass.WithEarlier(inputs);

  std::vector<int64_t> key_counts = Dispatch(attention, all, call);
  const sparsity::Controller* controller = attention.controller();
  if (!key_counts.empty()) Select(*controller, inputs, call, std::move(key_counts), pass);
  const at::Tensor query = Swapped(all.query);
  if (!pass.pattern || controller->exact_forward()) {
    pass.dense = {{.queries = query.size(2), .keys = {{0, rows_}}}};
    return Swapped(
        sparsity::MaskedAttention(query, Swapped(all.key), Swapped(all.value), pass.dense));
  }
  const kernels::AttentionOutput result =
      kernels::SparseAttention(query, Swapped(all.key), Swapped(all.value), *pass.pattern);
  pass.log_sum_exp = result.log_sum_exp;
  // The tail is the mean keys and values that stand in for the keys that were not selected. The
  // backward pass recomputes them, so that their gradient reaches the keys.
  pass.pattern->tail_key = pass.pattern->tail_value = at::Tensor();
  return Swapped(result.output);
}

std::vector<int64_t> KeyCache::Dispatch(SelfAttention& attention, const ChunkInputs& all,
                                        const CachedCall& call) const {
  const int64_t batch = all.query.size(0);
  std::vector<int64_t> most(all.query.size(2));
  for (size_t index = 0; index < own_.size(); ++index) {
    Sequence sequence = {views_[index]};
    for (int64_t clip = 0; clip < batch && !call.noise_levels.empty(); ++clip) {
      sequence.noise_levels.insert(sequence.noise_levels.end(), sequence.video.size(),
                                   call.noise_levels[clip * own_.size() + index]);
    }
    if (call.options.observed) {
      const int64_t first = RowOf(own_[index].tokens.begin) - earlier_rows_;
      attention.Observe(call.block, Rows(all.query, first, own_[index]), all.key, all.value,
                        sequence);
    }
    // One kernel serves the whole batch, so a head takes the most keys that any clip needs. If
    // other heads are sparse, a dense head goes through the sparse kernel too and selects every
    // key, since running it separately would need a copy of its cached keys.
    for (int64_t clip = 0; clip < batch; ++clip) {
      const auto counts = attention.Dispatch(call.block, sequence, clip, call.options);
      for (size_t head = 0; head < most.size(); ++head) {
        const int64_t count = counts.at(head) == sparsity::kDenseHead ? rows_ : counts[head];
        most[head] = std::max(most[head], count);
      }
    }
  }
  if (std::ranges::count(most, rows_) == std::ssize(most)) most.clear();
  return most;
}

KeySummary KeyCache::SummariseVisible(const sparsity::Controller& controller,
                                      const CachedCall& call, const KeySummary& own) {
  if (earlier_.empty()) return own;
  if (visible_summary_.features.defined()) {
    ReplaceLast(visible_summary_, own);
    return visible_summary_;
  }
  std::vector<KeySummary> parts;
  for (const mask::Segment& segment : earlier_) {
    KeySummary& summary = summaries_[segment.tokens.begin];
    if (!summary.features.defined()) {
      const int64_t row = RowOf(segment.tokens.begin);
      const at::Tensor key = Rows(keys_, row, segment);
      // The segment's queries were not stored. The keys' grouping does not depend on them, so any
      // tensor of the right shape will do.
      const at::Tensor any_query = key.narrow(2, 0, 1).expand({-1, -1, own.features.size(1), -1});
      summary = Summarise(ScoreSegment(controller, call, segment, any_query, key), Swapped(key),
                          Swapped(Rows(values_, row, segment)), controller.options().tail);
    }
    parts.push_back(summary);
  }
  parts.push_back(own);
  return visible_summary_ = Join(parts);
}

void KeyCache::Select(const sparsity::Controller& controller, const ChunkInputs& inputs,
                      const CachedCall& call, std::vector<int64_t> key_counts, CachedPass& pass) {
  const int64_t heads = inputs.query.size(2);
  const bool shares = CanShare(call.paired, pass.earlier_keys, rows_, own_.size());
  if (std::exchange(summaries_step_, controller.step()) != controller.step()) {
    summaries_.clear();
    visible_summary_ = {};
  }
  std::vector<KeySummary> parts;
  for (const mask::Segment& segment : own_) {
    const int64_t first = RowOf(segment.tokens.begin) - earlier_rows_;
    const at::Tensor key = Rows(inputs.key, first, segment);
    pass.scorings.push_back(
        shares ? call.paired->scorings[pass.scorings.size()]
               : ScoreSegment(controller, call, segment, Rows(inputs.query, first, segment), key));
    parts.push_back(Summarise(pass.scorings.back(), Swapped(key),
                              Swapped(Rows(inputs.value, first, segment)),
                              controller.options().tail));
    if (call.stores && !sealed_) summaries_[segment.tokens.begin] = parts.back();
  }

  std::vector<int64_t> key_lengths;
  for (const mask::Segment& segment : views_[0].segments()) {
    key_lengths.push_back(segment.tokens.size());
  }
  // The sink (the video's first frames) and the sliding window stay separate spans, so that the
  // same keys are selected as in a block-causal pass over the whole video.
  std::vector<kernels::Span> spans;
  spans.reserve(visible_.size());
  for (const TokenRange& range : visible_) spans.push_back({RowOf(range.begin), RowOf(range.end)});
  std::vector<int64_t> of_segments;
  for (size_t index = 0; index < own_.size(); ++index) {
    of_segments.insert(of_segments.end(), key_counts.begin(), key_counts.end());
  }
  const KeySummary own = Join(parts);
  const KeySummary keys = SummariseVisible(controller, call, own);
  pass.own_order = {.order = own.order, .places = own.places};
  kernels::SparsePattern& pattern = pass.pattern.emplace(
      shares ? *call.paired->pattern
             : sparsity::SelectPattern(
                   JoinScorings(pass.scorings, keys, std::move(key_lengths), spans), {},
                   std::move(of_segments), controller.Geometry(rows_)));
  pattern.key_order = keys.order;
  pattern.key_places = keys.places;
  pattern.tail_gains =
      controller.tail_fit().Gains(sparsity::HeadSet::Consecutive(call.block, 0, heads),
                                  inputs.query.size(0), std::ssize(own_), call.noise_levels);
  pattern.key_heads = KeyHeads(heads, keys_.size(2));
  if (controller.exact_forward()) return;
  pattern.tail_key = keys.tail_key;
  pattern.tail_value = keys.tail_value;
}

ChunkInputs CachedPass::WithEarlier(const ChunkInputs& inputs) const {
  return {inputs.query, at::cat({earlier_keys, inputs.key}, 1),
          at::cat({earlier_values, inputs.value}, 1)};
}

InputGradients CachedPass::Backward(const ChunkInputs& inputs, const at::Tensor& output,
                                    const at::Tensor& output_gradient) const {
  const at::NoGradGuard no_gradients;
  // A later pass over the chunk may have overwritten the chunk's own rows in the buffers, so they
  // are taken from `inputs`.
  const ChunkInputs all = WithEarlier(inputs);
  const int64_t earlier = earlier_keys.size(1);
  const at::Tensor key = Swapped(all.key);
  const at::Tensor value = Swapped(all.value);
  const at::Tensor query = Swapped(inputs.query);
  const at::Tensor upstream = Swapped(output_gradient);
  kernels::AttentionGradients gradients;
  if (pattern) {
    const kernels::SparsePattern own = WithOwnOrder(*pattern, earlier, own_order);
    // After an exact forward pass, the sparse one must run first; see SelfAttention::Backward.
    const kernels::AttentionOutput forward =
        log_sum_exp.defined() ? kernels::AttentionOutput{Swapped(output), log_sum_exp}
                              : kernels::SparseAttention(query, key, value, own);
    gradients = kernels::SparseAttentionBackward(upstream, query, key, value, own, forward);
  } else {
    gradients =
        sparsity::MaskedAttentionBackward(upstream, query, key, value, Swapped(output), dense);
  }
  return {Swapped(gradients.query), Swapped(gradients.key).slice(1, earlier),
          Swapped(gradients.value).slice(1, earlier)};
}

}  // namespace dsv::attention
