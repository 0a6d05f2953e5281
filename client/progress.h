#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dsv/v1/job_service.pb.h"

namespace dsv::client {

// Turns a job's events into lines of text. It has no clock and prints nothing.
class Progress {
 public:
  Progress(std::string job_id, v1::JobSpec spec);

  // Returns the lines to print for `event`. There is one per milestone, and a progress line every
  // 5% of the job or every 30 seconds.
  std::vector<std::string> Add(const v1::JobEvent& event);

  // The progress bar; empty unless the job is training.
  std::string Bar() const;

  // Says how the loss has changed, once there are two windows of steps to compare.
  std::optional<std::string> LossSummary() const;

  // Summarises the cosine similarity of sparse and dense gradients, if any step measured it.
  std::optional<std::string> GradientSummary() const;
  // Summarises sparse attention's error and the time that it saved, if any step ran sparse.
  std::optional<std::string> SparsitySummary() const;
  int64_t last_step() const { return last_.step(); }
  int64_t last_sparse_step() const { return last_sparse_.step(); }

 private:
  std::vector<std::string> AddStart(const v1::TrainingStarted& started);
  std::vector<std::string> AddStep(const v1::StepMetrics& step, int64_t unix_seconds);
  std::string DescribeLayoutInUse(const v1::StepMetrics& step);
  std::string DescribeSparsity(const v1::StepMetrics& step) const;
  std::string TimeLeft() const;

  const std::string job_id_;
  const v1::JobSpec spec_;
  const int64_t total_steps_;
  const int64_t steps_per_line_;
  // The loss shown is the mean over this many steps, since it varies widely with the noise level.
  const size_t window_;

  v1::JobState state_ = v1::JOB_STATE_UNSPECIFIED;
  std::map<std::string, v1::Stage> stages_;  // The stage of each expert's last step.
  v1::StepMetrics last_;
  v1::StepMetrics last_sparse_;
  std::optional<v1::GradientCheck> last_check_;
  std::deque<double> cosines_;  // The gradient cosine of each sparse step that was checked.
  std::deque<double> errors_;   // Each measurement of sparse attention's error.
  std::deque<double> recent_losses_;
  std::deque<double> recent_seconds_;
  std::optional<double> first_loss_;  // The mean of the first full window.
  size_t losses_seen_ = 0;
  int64_t last_line_step_ = 0;
  int64_t last_line_unix_seconds_ = 0;
  std::map<int64_t, v1::LayoutChange> pushed_layouts_;  // Sent but not yet used, by version.
};

}  // namespace dsv::client
