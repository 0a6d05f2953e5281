// SelfAttention's forward and backward passes. Each splits a batch into KeptAttention::Parts
// (ranges of clips), and runs each part with execution/executor.h.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <span>

#include "attention/input_checks.h"
#include "attention/self_attention_impl.h"
#include "kernels/tensors.h"

namespace dsv::attention {
namespace {

using Part = KeptAttention::Part;

bool IsDense(const std::vector<int64_t>& key_counts) {
  return std::ranges::count(key_counts, sparsity::kDenseHead) == std::ssize(key_counts);
}

// Returns whether the keys that `earlier` selected can be reused for this batch size and mask.
bool Fits(const KeptAttention& earlier, int64_t clips, const mask::Mask& video) {
  const Part& last = earlier.parts.back();
  return last.first_clip + last.clips == clips && last.call.sequence.video == video;
}

LocalInputs ClipsOf(const LocalInputs& inputs, int64_t first, int64_t count) {
  return {inputs.query.narrow(0, first, count), inputs.key.narrow(0, first, count),
          inputs.value.narrow(0, first, count)};
}

std::span<const double> LevelsOf(const Sequence& sequence, int64_t clip) {
  if (sequence.noise_levels.empty()) return {};
  const int64_t segments = sequence.video.size();
  return std::span(sequence.noise_levels).subspan(clip * segments, segments);
}

// `counts` has a key count for each segment and head. This returns each head's mean count, with
// each segment weighted by its number of queries.
std::vector<int64_t> MeanKeyCounts(const std::vector<int64_t>& counts, const mask::Mask& video) {
  const int64_t heads = std::ssize(counts) / video.size();
  std::vector<int64_t> means(heads);
  for (int64_t i = 0; i < std::ssize(counts); ++i) {
    means[i % heads] += counts[i] * video[i / heads].tokens.size();
  }
  for (int64_t& mean : means) mean = kernels::CeilDiv(mean, video.tokens());
  return means;
}

bool HasCachedKeys(const Sequence& sequence) {
  return sequence.video.queries().size() < sequence.video.tokens();
}

// `local` is the range of the sequence's tokens that this rank owns.
LocalInputs Checked(const SelfAttentionOptions& options, const sparsity::Controller* controller,
                    int64_t block, const LocalInputs& inputs, const Sequence& sequence,
                    TokenRange local) {
  CheckCall(options, block, sequence, inputs.query);
  CheckSelector(controller, sequence.video);
  const TokenRange queries = HasCachedKeys(sequence) ? sequence.video.queries() : local;
  return CheckedInputs(options, inputs, queries.size(), local.size());
}

}  // namespace

std::vector<int64_t> SelfAttention::Impl::KeyCounts(int64_t block, const Sequence& sequence,
                                                    int64_t clip, const CallOptions& call) const {
  if (controller && !call.dense) {
    return controller->SegmentKeyCounts(block, sequence.video, LevelsOf(sequence, clip),
                                        call.trial);
  }
  const size_t segments = sequence.video.SegmentsIn(sequence.video.queries()).size();
  return std::vector<int64_t>(segments * options.heads, sparsity::kDenseHead);
}

std::vector<Part> SelfAttention::Impl::CutBatch(int64_t block, const Sequence& sequence,
                                                int64_t batch, const CallOptions& call) const {
  std::vector<Part> parts;
  if (call.paired && !call.dense && Fits(*call.paired, batch, sequence.video)) {
    parts = call.paired->parts;
  } else {
    for (int64_t clip = 0; clip < batch; ++clip) {
      std::vector<int64_t> counts = KeyCounts(block, sequence, clip, call);
      const bool joins = clip > 0 && parts.back().call.segment_counts == counts &&
                         (call.same_as.empty() || IsDense(counts));
      if (!joins) {
        parts.push_back({clip,
                         0,
                         {.key_counts = MeanKeyCounts(counts, sequence.video),
                          .segment_counts = std::move(counts)}});
      }
      ++parts.back().clips;
    }
  }
  for (Part& part : parts) {
    part.call.block = block;
    part.call.dense = call.dense;
    part.call.sequence = {sequence.video, sequence.global_tokens};
    for (int64_t clip = part.first_clip; clip < part.first_clip + part.clips; ++clip) {
      std::ranges::copy(LevelsOf(sequence, clip),
                        std::back_inserter(part.call.sequence.noise_levels));
    }
    if (!sequence.global_mask.defined()) continue;
    // Copy `global_mask`, since the caller may overwrite it before the backward pass.
    part.call.sequence.global_mask =
        sequence.global_mask.narrow(0, part.first_clip, part.clips).clone();
  }
  return parts;
}

PassRecord SelfAttention::Impl::Run(const BlockCall& call, const LocalInputs& inputs,
                                    int64_t kept_bytes, const KeptPass* paired) {
  // A layout that balances sparse heads can be very unbalanced when all heads run dense. So a pass
  // that the caller forces to be dense gives every rank an equal number of heads instead.
  const int ranks = network.group().size();
  const bool evenly =
      controller && controller->sparse() && options.heads % ranks == 0 && call.dense;
  Schedule schedule = MakeSchedule(
      evenly ? dsv::layout::UlyssesLayout(static_cast<int>(options.heads), ranks)
             : layout[call.block],
      call.key_counts,
      {.ranks = ranks,
       .video = call.sequence.video,
       .global_tokens = call.sequence.global_tokens,
       .heads_per_key = call.heads_per_key,
       .group_size = GroupSize(),
       .shard_unit = shard_unit,
       .groups_by_content = controller && controller->grouping() == sparsity::Grouping::kContent,
       .may_fetch_selectively =
           controller && controller->options().selector != sparsity::Selector::kFullRank});
  return RunForward(network, runner, call, plans.For(std::move(schedule), inputs.query.size(0)),
                    inputs, kept_bytes, paired);
}

void SelfAttention::Impl::Count(const std::vector<int64_t>& counts, const Sequence& sequence,
                                int64_t clip, const CallOptions& call) {
  if (!controller) return;
  const mask::Mask& video = sequence.video;
  const std::span<const double> levels = LevelsOf(sequence, clip);
  for (int64_t index = 0; call.trial && index < video.size(); ++index) {
    const sparsity::ClipKind kind =
        controller->KindOf(video[index].VisibleKeys(), sparsity::BandOf(levels, index));
    trial_clips[kind.index()] +=
        static_cast<double>(video[index].tokens.Intersect(video.queries()).size()) /
        static_cast<double>(video.queries().size());
  }
  if (!in_step || !call.observed) return;
  tally.Add(*controller, calibration.costs, counts, video, levels);
  step_tokens += video.queries().size() + sequence.global_tokens;
}

void SelfAttention::Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const Sequence& sequence) {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  if (!self.controller || !self.controller->observing()) return;
  const LocalInputs inputs = Checked(self.options, controller(), block, {query, key, value},
                                     sequence, LocalTokens(sequence.tokens()));
  if (HasCachedKeys(sequence)) {
    TORCH_CHECK_VALUE(self.network.group().size() == 1 && sequence.global_tokens == 0,
                      "cached keys can be observed only on one rank, and without global tokens");
    return self.controller->Observe(
        block, /*first_head=*/0,
        {inputs.query.transpose(1, 2), inputs.key.transpose(1, 2), inputs.value.transpose(1, 2),
         sequence.video, sequence.noise_levels});
  }
  std::vector<TokenRange> shards(self.network.group().size());
  for (int rank = 0; rank < std::ssize(shards); ++rank)
    shards[rank] = TokensOfRank(sequence.tokens(), rank);
  RunObservation(self.network, *self.controller, {block, sequence}, shards, inputs);
}

std::vector<int64_t> SelfAttention::KeyCounts(int64_t block, const Sequence& sequence, int64_t clip,
                                              const CallOptions& call) {
  CheckSelector(controller(), sequence.video);
  std::vector<int64_t> counts = impl_->KeyCounts(block, sequence, clip, call);
  impl_->Count(counts, sequence, clip, call);
  return counts;
}

AttentionRecord SelfAttention::Forward(int64_t block, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value,
                                       const Sequence& sequence, const CallOptions& call) {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  TORCH_CHECK_VALUE(!HasCachedKeys(sequence), "Forward needs queries in every segment");
  const LocalInputs inputs = Checked(self.options, controller(), block, {query, key, value},
                                     sequence, LocalTokens(sequence.tokens()));
  const int64_t batch = query.size(0);
  TORCH_CHECK_VALUE(call.same_as.empty() || std::ssize(call.same_as) == batch, "same_as has ",
                    call.same_as.size(), " entries for ", batch, " clips");
  if (self.in_step && call.observed)
    Observe(block, inputs.query, inputs.key, inputs.value, sequence);
  // Time the kernels only inside a step. The timing's CUDA events are freed only when a step begins
  // or ends, so they would accumulate while videos are generated between steps.
  self.runner.set_timing(self.in_step && call.observed);
  if (self.in_step) {
    self.most_clips = std::max(self.most_clips, batch);
    self.most_global_tokens = std::max(self.most_global_tokens, sequence.global_tokens);
    self.heads_per_key = query.size(2) / key.size(2);
    if (std::exchange(self.heaviest_step, self.step) != self.step ||
        sequence.video.Pairs() > self.heaviest.Pairs()) {
      self.heaviest = sequence.video;
    }
  }

  const auto kept = std::make_shared<KeptAttention>(self.CutBatch(block, sequence, batch, call));
  std::vector<at::Tensor> outputs;
  for (Part& part : kept->parts) {
    part.call.heads_per_key = query.size(2) / key.size(2);
    for (int64_t clip = part.first_clip; clip < part.first_clip + part.clips; ++clip) {
      self.Count(part.call.segment_counts, sequence, clip, call);
    }
    const LocalInputs own = ClipsOf(inputs, part.first_clip, part.clips);
    if (!IsDense(part.call.key_counts) && self.controller->exact_forward()) {
      const BlockCall exact = {block, part.call.sequence,
                               std::vector<int64_t>(self.options.heads, sparsity::kDenseHead),
                               /*dense=*/true, part.call.heads_per_key};
      outputs.push_back(self.Run(exact, own, /*kept_bytes=*/0).output);
      part.kept.reset();
      continue;
    }
    for (const Part& earlier : std::span(kept->parts.data(), outputs.size())) {
      if (!call.same_as.empty() && earlier.first_clip == call.same_as[part.first_clip] &&
          earlier.call.segment_counts == part.call.segment_counts &&
          !IsDense(part.call.key_counts)) {
        part.kept = earlier.kept;
      }
    }
    PassRecord pass =
        self.Run(part.call, own, self.kept_row_bytes / batch * part.clips, part.kept.get());
    outputs.push_back(pass.output);
    part.kept = std::move(pass.kept);
  }
  return {kernels::Concatenate(outputs), kept};
}

InputGradients SelfAttention::Backward(const AttentionRecord& record, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value,
                                       const at::Tensor& output_gradient) {
  const at::NoGradGuard no_gradients;
  TORCH_CHECK(record.kept, "self-attention's backward pass got an empty record");
  const int64_t tokens = record.output.size(1);
  const LocalInputs inputs = CheckedInputs(impl_->options, {query, key, value}, tokens, tokens);
  const at::Tensor upstream = CheckedTensor(impl_->options, "output gradient", output_gradient,
                                            record.output.size(0), tokens, impl_->options.heads);
  std::array<std::vector<at::Tensor>, 3> gradients;
  for (const auto& [first, clips, call, kept] : record.kept->parts) {
    const LocalInputs own = ClipsOf(inputs, first, clips);
    // The sparse backward pass needs sparse attention's output and log-sum-exp; using those of
    // dense attention gives a far worse gradient. So if the forward pass was dense
    // (`exact_forward`), a sparse forward pass runs here first.
    const PassRecord pass = kept ? PassRecord{record.output.narrow(0, first, clips), kept}
                                 : impl_->Run(call, own, /*kept_bytes=*/0);
    const InputGradients part =
        RunBackward(impl_->network, impl_->runner, pass, own, upstream.narrow(0, first, clips));
    gradients[0].push_back(part.query);
    gradients[1].push_back(part.key);
    gradients[2].push_back(part.value);
  }
  return {kernels::Concatenate(gradients[0]), kernels::Concatenate(gradients[1]),
          kernels::Concatenate(gradients[2])};
}

}  // namespace dsv::attention
