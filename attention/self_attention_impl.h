// This is the state behind SelfAttention, whose methods are in three files: self_attention.cc sets
// it up and describes it, self_attention_passes.cc runs the forward and backward passes, and
// self_attention_steps.cc keeps what is learnt from step to step.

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
  // A part is a range of consecutive clips that run in one pass. They have the same dispatch, which
  // is the number of keys that each head selects.
  struct Part {
    int64_t first_clip;
    int64_t clips;
    BlockCall call;
    // This is null if the forward pass ran dense because of `exact_forward`. Backward then runs a
    // sparse forward pass of its own.
    std::shared_ptr<const KeptPass> kept;
  };
  std::vector<Part> parts;
};

class SelfAttention::Impl {
 public:
  Impl(const SelfAttentionOptions& settings, ProcessGroup all_ranks, const ProcessGroup& context);

  int64_t GroupSize() const { return controller ? controller->group_size() : shard_unit; }

  // Returns Controller::SegmentKeyCounts for one clip.
  std::vector<int64_t> Dispatch(int64_t block, const Sequence& sequence, int64_t clip,
                                const CallOptions& call) const;
  // Cuts a batch into parts. If `call.paired` can be reused, the parts are that call's, and each
  // comes with the KeptPass that has its selection. With `call.same_as`, each sparse clip is a part
  // of its own, so that it can take another's selection.
  std::vector<KeptAttention::Part> CutBatch(int64_t block, const Sequence& sequence, int64_t batch,
                                            const CallOptions& call) const;
  // Runs one part's forward pass on the block's layout; see RunForward.
  PassRecord Run(const BlockCall& call, const LocalInputs& inputs, int64_t kept_bytes,
                 const KeptPass* paired = nullptr);
  // Counts one clip, whose Dispatch was `counts`, in the gradient check or the step's report.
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
  // Layouts are planned for the mask with the most visible pairs in the latest step. A visible pair
  // is a query and a key that it may see.
  mask::Mask heaviest;
  int64_t heaviest_step = 0;
  int64_t heads_per_key = 1;
  bool state_is_new = false;
  bool state_predates_checks = false;

  int64_t step = 0;
  bool in_step = false;
  std::chrono::steady_clock::time_point step_began;
  // The number of tokens in the step, summed over its blocks and clips.
  int64_t step_tokens = 0;
  Tally tally;
  // This counts the clips in the sparse pass of the current gradient check, by their kind (size
  // class and range of noise levels).
  sparsity::KindCounts trial_clips{};
  sparsity::Stopwatch last_step;
};

}  // namespace dsv::attention
