// The methods of Job that handle the results of tasks in its output folder.

#include "absl/strings/str_cat.h"
#include "common/job/program.h"
#include "coordinator/jobs/job.h"

namespace dsv::coordinator {
namespace {

// Returns the reason why the job cannot run in its output folder, or "" if it can.
std::string Obstacle(const Finding& finding, const std::string& output) {
  if (finding.kind == Finding::Kind::kTaken) {
    return absl::StrCat("job ", finding.owner, " has used ", output,
                        " since this job last ran, so this job leaves it alone");
  }
  if (finding.kind != Finding::Kind::kCheckpointsGone) return "";
  return absl::StrCat(
      "the checkpoints in ", output,
      " have been removed; put one back, or `dsv resume` starts again without a checkpoint");
}

// Returns a message with the evidence of divergence, and what the user can do about it.
std::string DescribeDivergence(const v1::Job& job) {
  const v1::Checkpoint* choice = nullptr;
  for (const v1::Checkpoint& checkpoint : job.checkpoints()) {
    if (!checkpoint.unsound() && (choice == nullptr || !choice->best())) choice = &checkpoint;
  }
  return absl::StrCat("the run has diverged: ", job.divergence(), ". Lower the learning rate",
                      choice == nullptr
                          ? ", and start again"
                          : absl::StrCat(", and resume in another output from ", choice->path(),
                                         ", which is sound (from before the divergence)"));
}

}  // namespace

void Job::RecordFolderResult(const FolderResult& result) {
  for (const std::string& warning : result.warnings) context_.Warn(record_, warning);
  unsaved_ |= !result.warnings.empty();
  if (storage_.Record(result)) return RecordSurvey(result);
  if (!attempt_ || record_.attempt().awaiting_folder()) return;
  if (result.finding.kind == Finding::Kind::kSuperseded) {
    attempt_->Fail(FAULT_LOST, "a later attempt has been started in the job's folder");
    unsaved_ = true;
  }
  const auto& found = result.finding.checkpoints;
  const auto& listed = record_.job().checkpoints();
  if (found && !found->empty() && !listed.empty() &&
      found->back().step() == listed.rbegin()->step()) {
    ListCheckpoints(*found, record_, context_);
    unsaved_ = true;
  }
  if (result.finding.divergence) RecordDivergence(*result.finding.divergence);
}

void Job::RecordDivergence(const std::string& divergence) {
  v1::Job& job = *record_.mutable_job();
  if (divergence == job.divergence()) return;
  const bool is_new = job.divergence().empty();
  job.set_divergence(divergence);
  // This warning suggests no checkpoint, because which ones are usable is known only at the end.
  if (is_new) {
    context_.Warn(
        record_,
        absl::StrCat("the run has diverged: ", divergence,
                     ". Its checkpoints from before the divergence, if any, will be kept"));
  }
  unsaved_ = true;
}

void Job::Complete() {
  if (record_.job().divergence().empty()) return SetState(v1::JOB_STATE_SUCCEEDED, "");
  // The loss of a user's own script may be meant to rise, so divergence does not fail such a job.
  SetState(!IsProgram(spec()) ? v1::JOB_STATE_FAILED : v1::JOB_STATE_SUCCEEDED,
           DescribeDivergence(record_.job()));
}

void Job::RecordSurvey(const FolderResult& result) {
  const bool for_attempt = record_.attempt().awaiting_folder();
  if (!for_attempt && !awaits_storage()) return;
  unsaved_ = true;
  if (!result.status.ok()) {
    // The coordinator cannot reach the folder either, so no worker is to blame.
    record_.clear_suspects();
    const std::string trouble(result.status.message());
    return for_attempt ? attempt_->Fail(FAULT_STORAGE, trouble)
                       : AwaitStorage(trouble, kSurveyInterval);
  }

  const Finding& finding = result.finding;
  const std::string obstacle = Obstacle(finding, spec().output());
  if (finding.kind != Finding::Kind::kTaken) {
    record_.set_checkpoints_gone(finding.kind == Finding::Kind::kCheckpointsGone);
    ListCheckpoints(*finding.checkpoints, record_, context_);
    RecordDivergence(*finding.divergence);
  }
  if (!obstacle.empty()) {
    for_attempt ? attempt_->Fail(FAULT_FATAL, obstacle) : SetState(v1::JOB_STATE_FAILED, obstacle);
  } else if (finding.kind == Finding::Kind::kFinished) {
    if (!for_attempt) return Complete();
    record_.mutable_attempt()->set_completed(true);
    Requeue("its folder already holds its last step");
  } else if (for_attempt) {
    record_.set_has_folder(true);
    record_.set_earlier_attempts(finding.attempt - record_.job().attempt());
    record_.mutable_attempt()->set_awaiting_folder(false);
  } else {
    SetStorageTrouble("");
  }
}

void Job::AwaitStorage(const std::string& trouble, absl::Duration pause) {
  SetStorageTrouble(trouble);
  SetState(v1::JOB_STATE_QUEUED, kWaitingForStorage + trouble);
  wake_at_ = context_.now + pause;
}

std::string Job::WatchStorage() {
  std::string trouble = training_->storage_trouble();
  if (trouble.empty()) trouble = storage_.Trouble();
  // The ranks cannot start without the folder, so free their slots for other jobs.
  if (!trouble.empty() && record_.attempt().awaiting_folder()) {
    attempt_->Fail(FAULT_STORAGE, trouble);
  }
  SetStorageTrouble(trouble);
  return trouble;
}

void Job::SetStorageTrouble(const std::string& trouble) {
  if (trouble.empty() && record_.job().storage_trouble().empty()) return;
  std::string abridged = Abridge(trouble);
  if (abridged == record_.job().storage_trouble()) return;
  record_.mutable_job()->set_storage_trouble(std::move(abridged));
  demand_changed_ = unsaved_ = true;
}

}  // namespace dsv::coordinator
