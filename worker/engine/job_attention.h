// Adapts attention::SelfAttention, which does not use protobuf, to the service's messages. A layout
// says which rank (training process) computes which part of each attention head.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "attention/self_attention.h"
#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/layout.pb.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::trainer {

// Converts the job's `sparsity` settings into the form that SelfAttention takes.
sparsity::Settings SettingsOf(const v1::SparsitySpec& spec);

struct AttentionReport : attention::StepReport {
  v1::Stage stage = v1::STAGE_DENSE;  // Whether the step ran dense or sparse.
  // Each head's density (the share of the keys that it attends to) and approximation error. The
  // field is set only after a step that changed those values.
  std::optional<v1::SparsitySnapshot> snapshot;
};

class JobAttention : public attention::SelfAttention {
 public:
  // `layout_policy` decides the initial layout. `calibration` holds the kernel timings from the
  // job's first launch; if it is absent, rank 0 times the kernels or reads cached timings. `job` is
  // the group of all ranks, and `context` is this rank's context-parallel group.
  JobAttention(const attention::SelfAttentionOptions& options, v1::LayoutPolicy layout_policy,
               const std::optional<v1::Calibration>& calibration,
               const attention::ProcessGroup& job, const attention::ProcessGroup& context);

  // Calls SelfAttention::EndStep, and returns its report with `stage` and `snapshot` added.
  AttentionReport EndJobStep();

  // Switches to a layout that the coordinator sent. Call it between steps. If the layout is invalid
  // or no newer than the current one, this returns an error and changes nothing.
  absl::Status SetLayout(const v1::Layout& message);
  int64_t layout_version() const { return layout_version_; }

  v1::Calibration CalibrationMessage() const;

 private:
  std::string calibrated_device_;
  int context_ranks_;
  int64_t layout_version_ = 0;
};

}  // namespace dsv::trainer
