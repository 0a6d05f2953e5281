// SelfAttention computes sparse or dense self-attention for every transformer block of a model,
// across a context-parallel group of ranks. SelfAttention also stores each head's statistics.
//
//   attention.BeginStep(step);
//   for each batch: Forward in each block, then Backward in each
//   report = attention.EndStep();
//
// docs/method.md describes the method. The terms used here are:
//
// - A head's density is the fraction of its visible (unmasked) keys that a query attends to, and a
//   head's budget is the density that DSV assigns to the head. A selection is the keys that were
//   chosen for each group of queries.
// - The predictors are learnt low-rank projections that score the keys.
// - Profiling compares sparse with exact attention on sampled queries, in order to set budgets.
// - A layout says which rank computes which heads and queries in each block.
// - A row is one token's query, key or value in one head.
// - Global tokens, such as text, follow the video's tokens and are never left out of attention.
// - A segment is a range of tokens whose queries all see the same keys, such as a causal chunk of
//   frames or one of several packed clips; see mask/mask.h.
//
// All ranks must make the same calls to the constructor, SetLayout, BeginStep, EndStep and
// LoadState. All ranks of one context-parallel group, even a rank with no tokens, must make the
// same calls to Forward and Backward; different groups may run different numbers of clips. The
// layout and the number of ranks change results only by rounding. Autograd does not record Forward,
// so the caller must call Backward itself.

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

// The measured times of the dense and sparse kernels, and the density at which the times are equal.
struct Calibration {
  layout::Costs costs;
  // A head uses dense attention if its budget is above this density.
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
  // The total number of training steps.
  int64_t steps = 0;
  // The number of video tokens in the largest clip.
  int64_t max_tokens = 0;
  // When resuming training, pass the original run's SelfAttention::calibration(). If this field is
  // absent, rank 0 times the kernels, or reads earlier timings from a cache on disk.
  std::optional<Calibration> calibration;
  // Whether EndStep changes the layout as sparsity changes. Set this when training without DSV's
  // coordinator service, which otherwise chooses the layouts.
  bool rebalances = false;
  // Whether the constructor measures transfer speeds between ranks. `rebalances` implies this.
  bool measures_links = false;
  // The node (machine) number of each rank in the context-parallel group. If the list is empty,
  // ranks with the same host name are taken to be on the same node.
  std::vector<int> nodes;
  // The most bytes of other ranks' rows that one call of Forward may keep, so that Backward need
  // not fetch those rows again. The default is 0 if the context-parallel group is on one node, and
  // otherwise 1/16 of the GPU's memory divided by `blocks` (unlimited on a CPU).
  std::optional<int64_t> kept_row_bytes;
};

struct CallOptions {
  // If false, the call is left out of profiling, of the predictors' training and of StepReport.
  // Calls outside BeginStep and EndStep are always left out.
  bool observed = true;
  bool dense = false;  // If set, every head runs dense whatever its budget.
  bool trial = false;  // If set, this is the sparse pass of a gradient check; see AddCheck.
  // Classifier-free guidance subtracts the outputs of two passes over the same noisy clip. If the
  // passes selected different keys, their approximation errors would hide the true difference. To
  // reuse an earlier call's selection, set `paired` to that call's AttentionRecord::kept. Both
  // calls must have the same block and clips.
  std::shared_ptr<const KeptAttention> paired;
  // Like `paired`, but for clips within one batch. Clip i reuses the selection of clip same_as[i],
  // the first clip with the same noisy input. The list is empty if all clips differ.
  std::vector<int64_t> same_as;
};

// All fields but the last three are the same on every rank.
struct StepReport {
  bool sparse = false;  // Whether any head used sparse attention in the step.
  double density = 1;   // The mean over the step's heads and clips. A dense head counts as 1.
  // The predictors' training loss. Only steps that both profile and train the predictors set it.
  std::optional<double> predictor_loss;
  // The error of sparse attention's output relative to exact attention's output, as measured by the
  // latest profiling. This is set only if `sparse` is true.
  std::optional<double> error;
  // The time per rank that sparsity has saved in all steps, estimated from Calibration::costs.
  double seconds_saved = 0;
  // Whether any of these has happened since the previous EndStep: the heads were profiled, a head's
  // density changed, or LoadState was called.
  bool heads_changed = false;
  // Whether the next step runs on a new layout.
  bool rebalanced = false;
  // Messages for the caller to report: `notes` go to the log, and `warnings` to the user.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  // The time that this rank spent computing attention in the step, not counting waits for other
  // ranks. On a single GPU this is the previous step's time, so that EndStep need not synchronise.
  double compute_seconds = 0;
  // The bytes that this rank sent in the step to all other ranks, and to ranks on other nodes.
  int64_t bytes_sent = 0;
  int64_t bytes_between_nodes = 0;
};

// Returns the range of tokens that `rank` owns outside attention, when `ranks` ranks split a
// sequence of `tokens` tokens. The range may be empty. The range never changes during training, and
// does not depend on `options.dtype`.
TokenRange ShardOf(const SelfAttentionOptions& options, int64_t tokens, int rank, int ranks);

class SelfAttention {
 public:
  // `all` has every rank that trains the model, and `context` is this rank's context-parallel
  // group. The initial layout divides whole heads evenly among the ranks, as Ulysses does.
  SelfAttention(const SelfAttentionOptions& options, const ProcessGroup& all,
                const ProcessGroup& context);
  ~SelfAttention();

  // Returns the part of a sequence of `tokens` that this rank owns; see ShardOf.
  TokenRange LocalTokens(int64_t tokens) const;
  // Like LocalTokens, but for any rank of the context-parallel group.
  TokenRange TokensOfRank(int64_t tokens, int rank) const;

  // Takes this rank's queries, keys and values after RoPE, as [batch, local tokens, heads,
  // head_dim]. Returns attention's output in the shape of `query`, with the state that Backward
  // needs. For grouped-query attention, the keys and values may have fewer heads, and consecutive
  // query heads then share each key head.
  AttentionRecord Forward(int64_t block, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const Sequence& sequence,
                          const CallOptions& call = {});
  // Trains the predictors and profiles the heads, if either is due in this step. Forward does the
  // same, but Observe computes no attention output. On a single rank, `sequence.video` may come
  // from Mask::OfOneSegment, and `query` then has only that segment's tokens.
  void Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
               const at::Tensor& value, const Sequence& sequence);
  // Returns the number of keys that each head selects in one clip, as [segments, heads], and counts
  // the clip in the StepReport as Forward does. Callers that compute attention themselves, such as
  // the key cache, call this instead of Forward.
  std::vector<int64_t> KeyCounts(int64_t block, const Sequence& sequence, int64_t clip,
                                 const CallOptions& call);
  InputGradients Backward(const AttentionRecord& record, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& output_gradient);

  void BeginStep(int64_t step);  // Steps count from 1.
  // Call this as usual even if the optimiser step is skipped for NaN or infinite gradients. DSV
  // ignores attention statistics that are NaN or infinite.
  StepReport EndStep();

  // A gradient check measures how much sparsity changes the gradient of the model's weights. When
  // CheckIsDue, the caller runs some clips twice between BeginStep and EndStep: once with
  // CallOptions::dense and once with CallOptions::trial. Either pass may also be the one whose
  // gradient updates the weights. Every rank then passes AddCheck the same cosine between the two
  // gradients. AddCheck returns the cosine that budgets aim for if the sparsity setting `rule` is
  // `gradient`, and otherwise nothing.
  bool CheckIsDue() const;
  std::optional<double> AddCheck(double cosine);
  // Makes forward passes dense from now on, so that only backward passes are sparse. The call is
  // ignored if the user has set the sparsity setting `exact_forward`, whether to true or to false.
  void RequireExactForward();

  // Replaces the constructor's `all`, the ranks over which the heads' statistics are summed. Call
  // this if that process group is not yet known at construction.
  void SetWorldGroup(const ProcessGroup& all);

  // Call this between steps. An invalid layout throws c10::Error and leaves the old one in place.
  void SetLayout(layout::Layout blocks);
  const layout::Layout& layout() const;

  const Calibration& calibration() const;
  // Returns the speeds of transfers between ranks. A speed that was not measured is 0.
  const layout::Links& links() const;
  // Returns the sizes for which layouts are planned. `clips` and `global_tokens` are the largest
  // values that Forward has been given in any step so far.
  layout::AttentionShape Shape() const;
  // Returns the fraction of the clips so far in each band (range) of diffusion noise levels. The
  // list is empty if any clip had no noise level.
  std::vector<double> BandShares() const;
  // Returns the object that holds the profiles and budgets, or null if attention is always dense.
  const sparsity::Controller* controller() const;
  // Returns a line for the log, with the kernels in use and the value of Calibration::dense_above.
  std::string Describe() const;

  // Returns the tensors that a checkpoint must hold, as copies on the CPU. The tensors are the same
  // on every rank, and the map is empty if attention is always dense. Call State between steps.
  std::map<std::string, at::Tensor> State() const;
  // An empty `state` resets the predictors, profiles and budgets. A state that was saved for a
  // model of different sizes throws c10::Error.
  void LoadState(const std::map<std::string, at::Tensor>& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dsv::attention
