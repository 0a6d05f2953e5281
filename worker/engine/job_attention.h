// The self-attention of every block of a model, over a context-parallel group, with DSV's state.
//
//   attention.BeginStep(step);
//   for each clip: Forward in each block, then Backward in each
//   report = attention.EndStep();
//
// Every rank of the job calls the constructor, SetLayout, BeginStep, EndStep and LoadState alike.
// Every rank of a context-parallel group, even one that holds no tokens, calls Forward and Backward
// alike; groups may run different numbers of clips. Results depend on neither the layout nor the
// rank count. Autograd sees nothing of this.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "attention/attention_record.h"
#include "attention/exchange/process_group.h"
#include "attention/exchange/token_range.h"
#include "attention/sparsity/token_order.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/parallel_spec.pb.h"
#include "dsv/v1/sparsity_spec.pb.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::trainer {

struct JobAttentionOptions {
  int64_t blocks = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  // Of queries, keys and values.
  // With defaults filled in. Absent: attention is always dense, and nothing is profiled.
  std::optional<v1::SparsitySpec> sparsity;
  // The layout of version 0.
  v1::LayoutPolicy layout_policy = v1::LAYOUT_POLICY_PLANNED;
  uint64_t seed = 0;
  int64_t steps = 0;       // The job's length.
  int64_t max_tokens = 0;  // In the largest clip.
  // What the job's first attempt used. Absent: rank 0 measures it, or reads its cache.
  std::optional<v1::Calibration> calibration;
};

// The same on every rank, but for the last two fields.
struct AttentionReport {
  v1::Stage stage = v1::STAGE_DENSE;  // That the step ran in.
  double density = 1;
  std::optional<double> predictor_loss;
  // Set if heads were profiled or their densities changed, and after LoadState.
  std::optional<v1::SparsitySnapshot> snapshot;
  std::vector<std::string> notes;     // For the log.
  std::vector<std::string> warnings;  // For the user.
  // This rank's compute, without waiting. A lone GPU is not waited for: it gives the step before.
  double compute_seconds = 0;
  int64_t bytes_sent = 0;  // By this rank, to others.
};

class JobAttention {
 public:
  // `job` is every rank, and `context` the ranks that share this rank's clips.
  JobAttention(const JobAttentionOptions& options, const ProcessGroup& job,
               const ProcessGroup& context);
  ~JobAttention();

  // The part of a clip that this rank holds. It may be empty, and may change at EndStep.
  TokenRange LocalTokens(int64_t tokens) const;
  // The same for any rank of the context-parallel group.
  TokenRange TokensOfRank(int64_t tokens, int rank) const;

  // Takes this rank's tokens after RoPE, [batch, local tokens, heads, head_dim]. Only calls inside
  // a step are profiled and learnt from, so validate and sample between steps.
  AttentionRecord Forward(int64_t block, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const sparsity::TokenGrid& grid);
  // Every tensor is shaped like the output.
  InputGradients Backward(const AttentionRecord& record, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& output_gradient);

  void BeginStep(int64_t step);  // From 1.
  // Whatever is not finite is left out of DSV's state, so a skipped step needs no special care.
  AttentionReport EndStep();

  // Between steps. Refuses a stale or invalid layout, and keeps the last one.
  absl::Status SetLayout(const v1::Layout& layout);
  int64_t layout_version() const;

  const v1::Calibration& calibration() const;
  // One line for the log: the kernels that run, and the dispatcher's threshold.
  std::string Describe() const;

  // CPU copies, the same on every rank; empty for a dense job. Take them between steps.
  std::map<std::string, at::Tensor> State() const;
  // An empty state starts DSV afresh. Throws c10::Error if the state is another model's.
  void LoadState(const std::map<std::string, at::Tensor>& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dsv::trainer
