// The self-attention of every block of a model, over a context-parallel group, with DSV's state.
//
//   attention.BeginStep(step);
//   for each batch: Forward in each block, then Backward in each
//   report = attention.EndStep();
//
// All ranks call the constructor, SetLayout, BeginStep, EndStep and LoadState alike. Every rank of
// a context-parallel group, even one that holds no tokens, calls Forward and Backward alike; groups
// may run different numbers of clips. Results depend on neither the layout nor the rank count.
// Autograd sees nothing of this.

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

struct Calibration {
  layout::Costs costs;
  double dense_above = 1;  // A denser head runs dense.
};

struct SelfAttentionOptions {
  int64_t blocks = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  // The type of the queries, keys and values.
  // Absent: attention is always dense, and nothing is profiled.
  std::optional<sparsity::Settings> sparsity;
  uint64_t seed = 0;
  int64_t steps = 0;       // The run's length.
  int64_t max_tokens = 0;  // The video tokens in the largest clip.
  // The calibration that a resumed run began with. If it is absent, the first rank times the
  // kernels or reads its cache.
  std::optional<Calibration> calibration;
  // Whether EndStep changes the layout as sparsity changes, for a run that has no coordinator.
  bool rebalances = false;
  // Whether the links between ranks are timed at the start. `rebalances` implies it.
  bool measures_links = false;
  // For each rank of the context-parallel group, a number that it shares with those on its node.
  // Empty: ranks with one host name share a node.
  std::vector<int> nodes;
  // What a rank may hold of the rows that it fetched for one call of Forward, so that Backward need
  // not fetch them again. Absent: a small share of the device if the group spans nodes, or else 0.
  std::optional<int64_t> kept_row_bytes;
};

struct CallOptions {
  // Whether a call inside a step is profiled and learnt from, and counts in the step's report.
  bool observed = true;
  bool dense = false;  // If set, every head runs dense whatever its budget.
  bool trial = false;  // If set, this is the sparse pass of a gradient check; see AddCheck.
  // Passes over the same noisy clip are often subtracted from each other, and a different selection
  // in each would swamp their difference. `paired` is what an earlier call kept for this block and
  // these clips, and its selection is used again. `same_as` does that within the batch: for each
  // clip it names the first clip with the same input, and it is empty if all of them differ.
  std::shared_ptr<const KeptAttention> paired;
  std::vector<int64_t> same_as;
};

// Only the last three fields differ between ranks.
struct StepReport {
  bool sparse = false;  // Whether the step ran in the sparse stage, with budgets for sparse heads.
  double density = 1;
  std::optional<double> predictor_loss;
  // The relative error of attention's output at the latest profile. Sparse steps set it.
  std::optional<double> error;
  double seconds_saved = 0;  // An estimate for the whole run, from the calibration's costs.
  // Heads were profiled, their densities changed, or a state was loaded.
  bool heads_changed = false;
  bool rebalanced = false;            // The next step runs on a new layout.
  std::vector<std::string> notes;     // For the log.
  std::vector<std::string> warnings;  // For the user.
  // The time that this rank spent computing attention, without waiting for other ranks. A job on
  // one GPU reports the step before, so that it need not wait for the device.
  double compute_seconds = 0;
  int64_t bytes_sent = 0;           // What this rank sent to others.
  int64_t bytes_between_nodes = 0;  // The part of that which left its node.
};

// The part of a sequence of `tokens` that one of `ranks` holds. It may be empty. It depends on
// neither the state nor the tensors' type.
TokenRange ShardOf(const SelfAttentionOptions& options, int64_t tokens, int rank, int ranks);

class SelfAttention {
 public:
  // `all` is the ranks that train the model, and `context` those that share this rank's clips. It
  // starts on the Ulysses layout.
  SelfAttention(const SelfAttentionOptions& options, const ProcessGroup& all,
                const ProcessGroup& context);
  ~SelfAttention();

  // The tokens that this rank holds; see ShardOf.
  TokenRange LocalTokens(int64_t tokens) const;
  // The same for any rank of the context-parallel group.
  TokenRange TokensOfRank(int64_t tokens, int rank) const;

  // Takes this rank's tokens after RoPE, [batch, local tokens, heads, head_dim].
  AttentionRecord Forward(int64_t block, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const Sequence& sequence,
                          const CallOptions& call = {});
  // Only learns from and profiles the tensors, as Forward does inside a step.
  void Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
               const at::Tensor& value, const Sequence& sequence);
  // The gradients of Forward's inputs. Every tensor is shaped like the output.
  InputGradients Backward(const AttentionRecord& record, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& output_gradient);

  void BeginStep(int64_t step);  // Steps count from 1.
  // Whatever is not finite is left out of DSV's state, so a skipped step needs no special care.
  StepReport EndStep();

  // A gradient check takes some clips through two passes, one `dense` and one `trial`, and compares
  // the gradients of the model's weights. The caller makes both between BeginStep and EndStep, and
  // the step's own pass may be one of them. Every rank then gives AddCheck the same cosine. It
  // returns the cosine that the run holds, if its budgets follow one.
  bool CheckIsDue() const;
  std::optional<double> AddCheck(double cosine);
  // From now on only backward passes are sparse, unless the settings name `exact_forward`.
  void RequireExactForward();

  // Replaces the constructor's `all`, for a caller that learns of it only later.
  void PoolOver(const ProcessGroup& all);

  // Call it between steps. It throws c10::Error if the layout is not valid, and keeps the last one.
  void SetLayout(layout::Layout blocks);
  const layout::Layout& layout() const;

  const Calibration& calibration() const;
  // The links' speeds. One that was not measured is 0.
  const layout::Links& links() const;
  // The sizes by which layouts are planned. The numbers of clips and of global tokens are the
  // largest that any step has had so far.
  layout::AttentionShape Shape() const;
  // The share of the run's clips in each band of noise. It is empty unless all had a noise level.
  std::vector<double> BandShares() const;
  // The controller has the stage and the heads. It is null if attention is always dense.
  const sparsity::Controller* controller() const;
  // One line for the log: the kernels that run, and the dispatcher's threshold.
  std::string Describe() const;

  // Returns copies on the CPU, which are the same on every rank, or nothing if attention is always
  // dense. Call it between steps.
  std::map<std::string, at::Tensor> State() const;
  // An empty state starts DSV afresh. Throws c10::Error if the state is another model's.
  void LoadState(const std::map<std::string, at::Tensor>& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dsv::attention
