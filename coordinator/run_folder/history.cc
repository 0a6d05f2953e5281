#include "coordinator/run_folder/history.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/run/run_layout.h"
#include "common/run/step_journal.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

constexpr char kTensorBoardFolder[] = "tensorboard";
// The search for missing steps goes back through at most this many attempts. It cannot stop at an
// attempt without a journal (step log), because a journal is written only with a checkpoint.
constexpr int kMaxJournalsSought = 10'000;

}  // namespace

History::History(std::filesystem::path run)
    : run_(std::move(run)), metrics_(run_ / kMetricsFileName) {}

void History::ResumeFrom(int64_t step) {
  waiting_.clear();
  tensorboard_.reset();
  settled_step_ = step;
}

absl::Status History::Add(const v1::StepMetrics& step, absl::Time time) {
  Defer(step);
  return WriteWaiting(settled_step_, time);
}

absl::Status History::Complete(int64_t step, int attempt) {
  DSV_ASSIGN_OR_RETURN(const MetricsFile::End end, metrics_.FindEnd());
  const int64_t written = end.step;
  const int oldest = std::max(attempt - kMaxJournalsSought, 1);
  for (; attempt >= oldest && written < step && !waiting_.contains(written + 1); --attempt) {
    DSV_RETURN_IF_ERROR(
        ReadStepJournal(AttemptPath(run_, attempt), [&](const v1::StepMetrics& journaled) {
          if (journaled.step() > written && journaled.step() <= step) {
            waiting_.try_emplace(journaled.step(), journaled);
          }
        }));
  }
  DSV_RETURN_IF_ERROR(WriteWaiting(step, absl::Now()));
  settled_step_ = std::max(settled_step_, step);
  return metrics_.Sync();
}

absl::Status History::WriteWaiting(int64_t through, absl::Time time) {
  DSV_ASSIGN_OR_RETURN(const MetricsFile::End end, metrics_.FindEnd());
  int64_t last = end.step;
  waiting_.erase(waiting_.begin(), waiting_.upper_bound(last));
  std::vector<v1::StepMetrics> due;
  for (const auto& [number, step] : waiting_) {
    if (number > std::max(last, through) + 1) break;
    due.push_back(step);
    last = number;
  }
  if (due.empty()) return absl::OkStatus();
  // Write to TensorBoard first, because it tolerates a repeated step if we have to retry. A step
  // that is in metrics.jsonl is never written again.
  if (!tensorboard_) tensorboard_.emplace(run_ / kTensorBoardFolder);
  absl::Status status;
  for (const v1::StepMetrics& step : due) {
    if (status.ok()) status = tensorboard_->Append(step, time);
  }
  if (status.ok()) status = metrics_.Append(due, end);
  if (!status.ok()) tensorboard_.reset();
  return status;
}

}  // namespace dsv::coordinator
