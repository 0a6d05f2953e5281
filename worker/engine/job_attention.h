// Adapts the library's self-attention to a job. It takes and returns the service's protobuf
// messages.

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

// Converts the job's `sparsity` keys into the settings that the library takes.
sparsity::Settings SettingsOf(const v1::SparsitySpec& spec);

struct AttentionReport : attention::StepReport {
  v1::Stage stage = v1::STAGE_DENSE;             // The stage that the step ran in.
  std::optional<v1::SparsitySnapshot> snapshot;  // Set if the heads changed.
};

class JobAttention : public attention::SelfAttention {
 public:
  // `layout_policy` decides the first layout. `calibration` is the one that the job's first attempt
  // used; without it, rank 0 measures the device or reads its cache. `job` is the group of all
  // ranks, and `context` is the ranks that share this rank's clips.
  JobAttention(const attention::SelfAttentionOptions& options, v1::LayoutPolicy layout_policy,
               const std::optional<v1::Calibration>& calibration,
               const attention::ProcessGroup& job, const attention::ProcessGroup& context);

  // Calls EndStep, and adds the messages that the job reports.
  AttentionReport EndJobStep();

  // Call this between steps. It refuses a stale or invalid layout, and then keeps the current one.
  absl::Status SetLayout(const v1::Layout& message);
  int64_t layout_version() const { return layout_version_; }

  v1::Calibration CalibrationMessage() const;

 private:
  std::string calibrated_device_;
  int context_ranks_;
  int64_t layout_version_ = 0;
};

}  // namespace dsv::trainer
