// Wraps attention::SelfAttention so that it takes and returns the protobuf messages that a job
// exchanges with the coordinator (the server that manages jobs). A layout says which rank (training
// process) computes which part of each attention head.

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

sparsity::Settings SettingsOf(const v1::SparsitySpec& spec);

struct AttentionReport : attention::StepReport {
  v1::Stage stage = v1::STAGE_DENSE;  // Whether the step used dense or sparse attention.
  // Each head's density (the fraction of the keys that a query attends to) and the relative error
  // of the head's output. The field is set only if StepReport::heads_changed is true.
  std::optional<v1::SparsitySnapshot> snapshot;
};

class JobAttention : public attention::SelfAttention {
 public:
  // `layout_policy` decides the initial layout. `calibration` holds the attention kernels' timings
  // from the job's first launch. If `calibration` is absent, rank 0 times the kernels or reads
  // cached timings. `job` contains all ranks, and `context` is this rank's context-parallel group.
  JobAttention(const attention::SelfAttentionOptions& options, v1::LayoutPolicy layout_policy,
               const std::optional<v1::Calibration>& calibration,
               const attention::ProcessGroup& job, const attention::ProcessGroup& context);

  // Calls SelfAttention::EndStep, and returns the report with `stage` and `snapshot` added.
  AttentionReport EndJobStep();

  // Switches to a layout that the coordinator sent. Call this between training steps. Returns an
  // error and changes nothing if the layout is invalid or its version is at most layout_version().
  absl::Status SetLayout(const v1::Layout& message);
  int64_t layout_version() const { return layout_version_; }

  v1::Calibration CalibrationMessage() const;

 private:
  std::string calibrated_device_;
  int context_ranks_;
  int64_t layout_version_ = 0;
};

}  // namespace dsv::trainer
