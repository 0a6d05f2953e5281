// DSV's self-attention in a job's terms: its spec goes in, and its messages come out.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "attention/self_attention.h"
#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::trainer {

struct JobAttentionOptions {
  int64_t blocks = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  // Of queries, keys and values.
  // Absent: attention is always dense, and nothing is profiled.
  std::optional<v1::SparsitySpec> sparsity;
  // The layout of version 0.
  v1::LayoutPolicy layout_policy = v1::LAYOUT_POLICY_PLANNED;
  uint64_t seed = 0;
  int64_t steps = 0;       // The job's length.
  int64_t max_tokens = 0;  // In the largest clip.
  // What the job's first attempt used. Absent: rank 0 measures it, or reads its cache.
  std::optional<v1::Calibration> calibration;
  // As in SelfAttentionOptions.
  bool measures_links = false;
  std::vector<int> nodes;
  int64_t kept_row_bytes = 0;
};

struct AttentionReport : attention::StepReport {
  v1::Stage stage = v1::STAGE_DENSE;             // That the step ran in.
  std::optional<v1::SparsitySnapshot> snapshot;  // Set if the heads changed.
};

// Adds what a job reports and is told, in the service's messages.
class JobAttention : public attention::SelfAttention {
 public:
  // `job` is every rank, and `context` the ranks that share this rank's clips.
  JobAttention(const JobAttentionOptions& options, const attention::ProcessGroup& job,
               const attention::ProcessGroup& context);

  AttentionReport EndJobStep();

  // Between steps. Refuses a stale or invalid layout, and keeps the last one.
  absl::Status SetLayout(const v1::Layout& message);
  int64_t layout_version() const { return layout_version_; }

  v1::Calibration CalibrationMessage() const;

 private:
  JobAttentionOptions options_;
  int context_ranks_;
  int64_t layout_version_ = 0;
};

}  // namespace dsv::trainer
