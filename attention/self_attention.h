// SelfAttention computes the self-attention of every block of a model, sparse or dense, over a
// context-parallel group of ranks. It also holds all that DSV learns about the model.
//
//   attention.BeginStep(step);
//   for each batch: Forward in each block, then Backward in each
//   report = attention.EndStep();
//
// docs/method.md describes the method. The terms used here are:
//
// - A head's density is the share of its visible keys that a query attends to, and its budget is
//   the density that it is given. A selection is the keys that were chosen for each group of
//   queries.
// - The predictors are learnt low-rank projections that score the keys.
// - A profile compares sparse with exact attention on a sample of queries, to set the budgets.
// - A layout says which rank computes which heads and queries in each block.
// - A row is one token's query, key or value in one head.
// - Global tokens, such as text, follow the video's tokens and are never left out of attention.
// - A segment is a range of tokens whose queries all see the same keys, such as a causal chunk of
//   frames or one of several packed clips; see mask/mask.h.
//
// All ranks must make the same calls of the constructor, SetLayout, BeginStep, EndStep and
// LoadState. Every rank of a context-parallel group, even one that holds no tokens, must make the
// same calls of Forward and Backward; different groups may run different numbers of clips. The
// layout and the number of ranks change results only by rounding. Autograd records none of this, so
// the caller must call Backward itself.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attention/attention_record.h"
#include "attention/exchange/process_group.h"
#include "attention/layout/costs.h"
#include "attention/layout/layout.h"
#include "attention/layout/links.h"
#include "attention/layout/shape.h"
#include "attention/sequence.h"
#include "attention/sparsity/settings.h"
#include "attention/sparsity/token_range.h"

namespace dsv::sparsity {
class Controller;
}  // namespace dsv::sparsity

namespace dsv::attention {

using sparsity::TokenRange;

// The kernels' measured costs, and the threshold that follows from them.
struct Calibration {
  layout::Costs costs;
  // A head whose density would be above this runs dense.
  double dense_above = 1;
};

struct SelfAttentionOptions {
  int64_t blocks = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  // The type of the queries, keys and values.
  // If this is absent, attention is always dense and nothing is profiled.
  std::optional<sparsity::Settings> sparsity;
  uint64_t seed = 0;
  // The number of steps in the whole run.
  int64_t steps = 0;
  // The number of video tokens in the largest clip.
  int64_t max_tokens = 0;
  // The calibration that a resumed run began with. If it is absent, the first rank times the
  // kernels, or reads earlier timings from a cache on disk.
  std::optional<Calibration> calibration;
  // Whether EndStep changes the layout as sparsity changes. It is for runs that have no coordinator
  // (the service that otherwise plans the layouts).
  bool rebalances = false;
  // Whether the constructor measures the speed of transfers between ranks. `rebalances` implies it.
  bool measures_links = false;
  // This has a node number for each rank of the context-parallel group. If it is empty, ranks with
  // the same host name are taken to share a node.
  std::vector<int> nodes;
  // The number of bytes of fetched rows that a rank may keep from one call of Forward, so that
  // Backward need not fetch them again. The default is a small share of the device's memory if the
  // group spans nodes, and otherwise 0.
  std::optional<int64_t> kept_row_bytes;
};

struct CallOptions {
  // Whether a call inside a step is profiled, trains the predictors and counts in the step's
  // report.
  bool observed = true;
  bool dense = false;  // If set, every head runs dense whatever its budget.
  bool trial = false;  // If set, this is the sparse pass of a gradient check; see AddCheck.
  // Guidance and similar methods subtract two passes over the same noisy clip, and a different
  // selection in each would swamp their difference. To reuse an earlier call's selection, set this
  // to the `kept` of its record. That call must have had the same block and clips.
  std::shared_ptr<const KeptAttention> paired;
  // This shares selections within one batch. For each clip, it gives the index of the first clip
  // with the same noisy input. It is empty if all clips differ.
  std::vector<int64_t> same_as;
};

// Only the last three fields differ between ranks.
struct StepReport {
  bool sparse = false;  // Whether the step ran in the sparse stage, with budgets for sparse heads.
  double density = 1;   // The mean over the step's heads and clips. A dense head counts as 1.
  // This is set only on steps that both profiled the heads and trained the predictors.
  std::optional<double> predictor_loss;
  // The relative error of attention's output at the latest profile. Only sparse steps set it.
  std::optional<double> error;
  // The time that sparsity has saved in the run so far, estimated from the calibration's costs.
  double seconds_saved = 0;
  // Whether heads were profiled, their densities changed, or a state was loaded.
  bool heads_changed = false;
  // Whether the next step runs on a new layout.
  bool rebalanced = false;
  // Notes are meant for the log, and warnings for the user.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  // The time that this rank spent computing attention, not counting waits for other ranks. A job on
  // one GPU reports the previous step's time, so that it need not wait for the device.
  double compute_seconds = 0;
  // The number of bytes that this rank sent to others, and the part of them that left its node.
  int64_t bytes_sent = 0;
  int64_t bytes_between_nodes = 0;
};

// Returns the part of a sequence of `tokens` that `rank` owns outside attention, in a group of
// `ranks`. It may be empty. It depends on neither the learnt state nor the tensors' dtype.
TokenRange ShardOf(const SelfAttentionOptions& options, int64_t tokens, int rank, int ranks);

class SelfAttention {
 public:
  // `all` holds every rank that trains the model, and `context` the ranks that share this rank's
  // clips. The first layout is that of Ulysses, which deals the heads out evenly.
  SelfAttention(const SelfAttentionOptions& options, const ProcessGroup& all,
                const ProcessGroup& context);
  ~SelfAttention();

  // Returns the part of a sequence of `tokens` that this rank owns; see ShardOf.
  TokenRange LocalTokens(int64_t tokens) const;
  // Returns the same for any rank of the context-parallel group.
  TokenRange TokensOfRank(int64_t tokens, int rank) const;

  // Takes this rank's tokens after RoPE, as [batch, local tokens, heads, head_dim]. Returns their
  // output in the same shape, together with what Backward needs. The keys and values may have a
  // number of heads that divides the queries', and then consecutive query heads share each key
  // head.
  AttentionRecord Forward(int64_t block, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const Sequence& sequence,
                          const CallOptions& call = {});
  // Trains the predictors and profiles the heads if that is due, as Forward does inside a step, but
  // computes no output. On a single rank the sequence's mask may come from Mask::OfOneSegment, and
  // then `query` has only that segment's tokens.
  void Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
               const at::Tensor& value, const Sequence& sequence);
  // Returns the number of keys that each head selects in one clip (see
  // Controller::SegmentKeyCounts), and counts the clip in the step's report as Forward does. It is
  // for a caller that computes attention itself, such as a key cache.
  std::vector<int64_t> Dispatch(int64_t block, const Sequence& sequence, int64_t clip,
                                const CallOptions& call);
  // Returns the gradients of Forward's inputs.
  InputGradients Backward(const AttentionRecord& record, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& output_gradient);

  void BeginStep(int64_t step);  // Steps count from 1.
  // Call this even if the optimiser's step is skipped for gradients that are not finite. DSV
  // ignores any statistics of attention that are not finite.
  StepReport EndStep();

  // A gradient check takes some clips through two passes, one with CallOptions::dense and one with
  // CallOptions::trial, and compares the gradients of the model's weights. The caller makes both
  // between BeginStep and EndStep, and the step's own pass may be one of them. Every rank then
  // gives AddCheck the same cosine between the two gradients. AddCheck returns the run's target for
  // that cosine, or nothing if the budgets follow another rule.
  bool CheckIsDue() const;
  std::optional<double> AddCheck(double cosine);
  // Makes forward passes dense from now on, so that only backward passes are sparse. It has no
  // effect if the settings give `exact_forward` a value.
  void RequireExactForward();

  // Replaces the constructor's `all`, the ranks over which measurements are summed. It is for a
  // caller that learns of that group only later.
  void PoolOver(const ProcessGroup& all);

  // Call this between steps. If the layout is not valid, it throws c10::Error and keeps the old
  // one.
  void SetLayout(layout::Layout blocks);
  const layout::Layout& layout() const;

  const Calibration& calibration() const;
  // Returns the speeds of transfers between ranks. A speed that was not measured is 0.
  const layout::Links& links() const;
  // Returns the sizes for which layouts are planned. The numbers of clips and of global tokens are
  // the largest that any step has had so far.
  layout::AttentionShape Shape() const;
  // Returns the share of the run's clips in each band (range) of noise levels. The list is empty
  // unless every clip had a noise level.
  std::vector<double> BandShares() const;
  // Returns the controller, which has the profiles and budgets, or null if attention is always
  // dense.
  const sparsity::Controller* controller() const;
  // Returns one line for the log, which names the kernels that run and the density above which a
  // head runs dense.
  std::string Describe() const;

  // Returns the tensors that a checkpoint must hold, as copies on the CPU. They are the same on
  // every rank, and there are none if attention is always dense. Call it between steps.
  std::map<std::string, at::Tensor> State() const;
  // An empty state starts DSV afresh. A state from a model of other sizes throws c10::Error.
  void LoadState(const std::map<std::string, at::Tensor>& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dsv::attention
