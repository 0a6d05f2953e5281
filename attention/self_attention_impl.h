// The private state of SelfAttention (self_attention.h defines the terms). self_attention.cc has
// the constructor and accessors, self_attention_passes.cc has the forward and backward passes, and
// self_attention_steps.cc has the work between steps.

#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "attention/execution/executor.h"
#include "attention/rebalancer.h"
#include "attention/self_attention.h"
#include "attention/setup.h"
#include "attention/tally.h"

namespace dsv::attention {

struct KeptAttention {
  // A part is a range of a batch's clips that the executor runs in one call. Each head selects the
  // same number of keys in every clip of a part.
  struct Part {
    int64_t first_clip;
    int64_t clips;
    BlockCall call;
    // This is null if the setting `exact_forward` made the forward pass dense. Backward then starts
    // by running a sparse forward pass.
    std::shared_ptr<const KeptPass> kept;
  };
  std::vector<Part> parts;
};

class SelfAttention::Impl {
 public:
  Impl(const SelfAttentionOptions& settings, ProcessGroup all_ranks, const ProcessGroup& context);

  int64_t GroupSize() const { return controller ? controller->group_size() : shard_unit; }

  // Returns the number of keys that each head selects in one clip, as [segments, heads].
  std::vector<int64_t> KeyCounts(int64_t block, const Sequence& sequence, int64_t clip,
                                 const CallOptions& call) const;
  // Splits a batch into KeptAttention::Parts. If the keys that the call `call.paired` selected can
  // be reused, this returns that earlier call's parts, whose `kept` holds those keys. With
  // `call.same_as`, each sparse clip becomes a separate part, so that clips can share a selection.
  std::vector<KeptAttention::Part> CutBatch(int64_t block, const Sequence& sequence, int64_t batch,
                                            const CallOptions& call) const;
  PassRecord Run(const BlockCall& call, const LocalInputs& inputs, int64_t kept_bytes,
                 const KeptPass* paired = nullptr);
  // Adds one clip to `trial_clips` if `call.trial` is set, and to `tally` if `call.observed` is set
  // during a step. `counts` is the result of KeyCounts.
  void Count(const std::vector<int64_t>& counts, const Sequence& sequence, int64_t clip,
             const CallOptions& call);

  SelfAttentionOptions options;
  int64_t shard_unit = ShardUnit(options);
  ProcessGroup all;
  Network network;
  int64_t kept_row_bytes;
  dsv::layout::Links links;
  Calibration calibration;
  std::unique_ptr<sparsity::Controller> controller;  // Null if attention is always dense.
  TaskRunner runner;
  ExchangePlans plans;
  dsv::layout::Layout layout;
  std::optional<Rebalancer> rebalancer;
  int64_t most_clips = 1;  // The largest batch that Forward has had inside a step.
  int64_t most_global_tokens = 0;
  // Of the latest step's attention masks, the one with the most unmasked query-key pairs. Layouts
  // are planned for this mask.
  mask::Mask heaviest;
  int64_t heaviest_step = 0;
  int64_t heads_per_key = 1;
  bool state_is_new = false;
  bool state_predates_checks = false;

  int64_t step = 0;
  bool in_step = false;
  std::chrono::steady_clock::time_point step_began;
  // The number of query tokens in the current step, summed over all blocks and clips.
  int64_t step_tokens = 0;
  Tally tally;
  // The number of clips in the sparse pass of the current gradient check, counted separately for
  // each clip size and range of noise levels (see sparsity::ClipKind).
  sparsity::KindCounts trial_clips{};
  sparsity::Stopwatch last_step;
};

}  // namespace dsv::attention
