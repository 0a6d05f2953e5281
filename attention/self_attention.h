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
  at::ScalarType dtype = at::kFloat;  // Of queries, keys and values.
  // Absent: attention is always dense, and nothing is profiled.
  std::optional<sparsity::Settings> sparsity;
  uint64_t seed = 0;
  int64_t steps = 0;       // The run's length.
  int64_t max_tokens = 0;  // In the grid of the largest clip.
  // What the run has used so far. Absent: the first rank measures it, or reads its cache.
  std::optional<Calibration> calibration;
  // Whether EndStep changes the layout as sparsity changes, for a run that has no coordinator.
  bool rebalances = false;
  // Whether the links are timed at the start, as they are for `rebalances`.
  bool measures_links = false;
  // For each rank of the context-parallel group, a number that it shares with those on its node.
  // Empty: ranks with one host name share a node.
  std::vector<int> nodes;
  // What a rank may hold of the rows that it fetched for one call of Forward, so that Backward need
  // not fetch them again. Absent: a small share of the device if the group spans nodes, or else 0.
  std::optional<int64_t> kept_row_bytes;
};

struct CallOptions {
  // Whether a call inside a step is profiled and learnt from, and counts in its report.
  bool observed = true;
  bool dense = false;  // Every head, whatever its budget.
};

// The same on every rank, but for the last three fields.
struct StepReport {
  bool sparse = false;  // The stage that the step ran in.
  double density = 1;
  std::optional<double> predictor_loss;
  // Of attention's output on sparse steps, from the latest comparisons with exact attention.
  std::optional<double> error;
  double seconds_saved = 0;  // Since the run began, by the calibration's costs.
  // Heads were profiled, their densities changed, or a state was loaded.
  bool heads_changed = false;
  bool rebalanced = false;            // The next step runs on a new layout.
  std::vector<std::string> notes;     // For the log.
  std::vector<std::string> warnings;  // For the user.
  // This rank's compute, without waiting. A lone GPU is not waited for: it gives the step before.
  double compute_seconds = 0;
  int64_t bytes_sent = 0;           // By this rank, to others.
  int64_t bytes_between_nodes = 0;  // A part of those.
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

  // ShardOf for this rank.
  TokenRange LocalTokens(int64_t tokens) const;
  // The same for any rank of the context-parallel group.
  TokenRange TokensOfRank(int64_t tokens, int rank) const;

  // Takes this rank's tokens after RoPE, [batch, local tokens, heads, head_dim].
  AttentionRecord Forward(int64_t block, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const Sequence& sequence, CallOptions call = {});
  // Only learns from and profiles the tensors, as Forward does inside a step.
  void Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
               const at::Tensor& value, const Sequence& sequence);
  // Every tensor is shaped like the output.
  InputGradients Backward(const AttentionRecord& record, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& output_gradient);

  void BeginStep(int64_t step);  // From 1.
  // Whatever is not finite is left out of DSV's state, so a skipped step needs no special care.
  StepReport EndStep();
  // Replaces the constructor's `all`, for a caller that learns of it only later.
  void PoolOver(const ProcessGroup& all);

  // Between steps. Throws c10::Error if the layout is not valid, and keeps the last one.
  void SetLayout(layout::Layout blocks);
  const layout::Layout& layout() const;

  const Calibration& calibration() const;
  // As measured; 0 for what was not.
  const layout::Links& links() const;
  // The sizes by which layouts are planned. The numbers of clips and of global tokens are the
  // largest that any step has had so far.
  layout::AttentionShape Shape() const;
  // Of the job's clips so far, by band of noise. Empty unless all had a noise level.
  std::vector<double> BandShares() const;
  // The stage and the heads. Null if attention is always dense.
  const sparsity::Controller* controller() const;
  // One line for the log: the kernels that run, and the dispatcher's threshold.
  std::string Describe() const;

  // CPU copies, the same on every rank; empty if attention is always dense. Take them between
  // steps.
  std::map<std::string, at::Tensor> State() const;
  // An empty state starts DSV afresh. Throws c10::Error if the state is another model's.
  void LoadState(const std::map<std::string, at::Tensor>& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dsv::attention
