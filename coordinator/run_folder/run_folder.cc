#include "coordinator/run_folder/run_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/run/run_locks.h"
#include "common/run/sparsity_profile.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "coordinator/run_folder/checkpoint_files.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr char kReplacedName[] = "replaced.jsonl";
constexpr char kRewoundName[] = ".history-rewound";

std::vector<v1::Checkpoint> Describe(const std::vector<StoredCheckpoint>& stored,
                                     const std::vector<Verdict>& verdicts) {
  std::vector<v1::Checkpoint> checkpoints(stored.size());
  for (size_t index = 0; index < stored.size(); ++index) {
    v1::Checkpoint& checkpoint = checkpoints[index];
    checkpoint.set_step(stored[index].step);
    checkpoint.set_path(stored[index].path.string());
    checkpoint.set_unsound(!verdicts[index].sound);
    if (const auto loss = verdicts[index].validation_loss) checkpoint.set_validation_loss(*loss);
  }
  if (const auto best = FindBest(verdicts)) checkpoints[*best].set_best(true);
  return checkpoints;
}

const StoredCheckpoint* FindStep(const RunContents& contents, int64_t step) {
  const auto found = std::ranges::find(contents.checkpoints, step, &StoredCheckpoint::step);
  return found == contents.checkpoints.end() ? nullptr : &*found;
}

}  // namespace

RunFolder::RunFolder(std::string job_id, const fs::path& folder)
    : job_id_(std::move(job_id)), folder_(folder), history_(folder) {}

FolderResult RunFolder::Do(const FolderTask& task) {
  absl::StatusOr<Finding> finding =
      std::visit([&](const auto& work) { return Run(work); }, task.work);
  return {task.job_id, task.ticket, finding.status(), std::move(finding).value_or(Finding{}),
          std::exchange(warnings_, {})};
}

absl::StatusOr<Finding> RunFolder::Run(const SurveyFolder& survey) {
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(folder_));
  if ((survey.has_trained && !contents.has_attempts) ||
      (survey.has_folder && contents.owner.empty())) {
    return absl::UnavailableError(folder_.string() +
                                  " no longer holds this run: it was deleted or moved, or is not "
                                  "mounted on the coordinator's machine");
  }
  if (IsTaken(contents, survey)) return Finding{Finding::Kind::kTaken, contents.owner};
  if (contents.owner != job_id_ && IsAttemptClaimed(AttemptPath(folder_, contents.owner_attempt))) {
    return absl::UnavailableError(
        absl::StrCat("job ", contents.owner, " is still using ", folder_.string()));
  }
  DSV_RETURN_IF_ERROR(judge_.CatchUp(folder_));
  Finding finding{.checkpoints = Describe(contents.checkpoints, judge_.Judge(contents.checkpoints)),
                  .divergence = judge_.divergence()};
  const int64_t linked = contents.linked_step.value_or(0);
  if (linked >= survey.job_steps && FindStep(contents, linked) != nullptr) {
    DSV_ASSIGN_OR_RETURN(const std::vector<StoredSample> samples, ListSamples(folder_));
    if (std::ranges::all_of(samples, &StoredSample::decoded)) {
      finding.kind = Finding::Kind::kFinished;
    }
  } else if (contents.checkpoints.empty() && !survey.may_start_again &&
             (survey.expects_checkpoints || (contents.linked_step && contents.owner == job_id_))) {
    finding.kind = Finding::Kind::kCheckpointsGone;
  }
  if (finding.kind != Finding::Kind::kInOrder) return finding;

  // Check the inputs before creating anything. If they are missing, the shared storage may not be
  // mounted, and the output would land on a local disk.
  DSV_RETURN_IF_ERROR(CheckInputsReadable(survey.inputs));
  DSV_RETURN_IF_ERROR(CreateFolders(folder_ / "attempts"));
  if (survey.token.empty()) {
    DSV_RETURN_IF_ERROR(CheckWritable(folder_ / "attempts"));
  } else {
    DSV_ASSIGN_OR_RETURN(finding.attempt, MakeAttemptFolder(survey, contents.last_attempt));
    claim_ = ClaimAttempt(AttemptPath(folder_, finding.attempt));
  }
  if (contents.checkpoints.empty()) {
    for (const char* name : {kCheckpointLinkName, kBestLinkName}) UnlinkCheckpoint(folder_, name);
  }
  return finding;
}

// Returns whether another job has used the folder since this job was admitted, which can happen
// under another coordinator. This job must not resume from that job's work.
bool RunFolder::IsTaken(const RunContents& contents, const SurveyFolder& survey) const {
  if (contents.owner.empty() || contents.owner == job_id_) return false;
  return contents.owner != survey.previous_owner ||
         contents.owner_attempt > survey.earlier_attempts ||
         (!contents.checkpoints.empty() && !survey.resumes);
}

absl::StatusOr<int> RunFolder::MakeAttemptFolder(const SurveyFolder& survey,
                                                 int last_attempt) const {
  const fs::path last = AttemptPath(folder_, last_attempt);
  if (CheckAttemptFolder(last, survey.token).ok()) return last_attempt;
  const int number = std::max(survey.least_attempt, last_attempt + 1);
  const fs::path folder = AttemptPath(folder_, number);
  // If two coordinators choose the same number, only one mkdir succeeds.
  if (mkdir(folder.c_str(), 0777) != 0) return FileError("create the folder", folder);
  absl::Status labelled = WriteAttemptLabel(folder, {job_id_, survey.token});
  if (labelled.ok()) labelled = SyncPath(folder.parent_path());
  if (!labelled.ok()) {
    rmdir(folder.c_str());
    return labelled;
  }
  // Remove the previous attempt's folder if it was never used. Otherwise a job that waits for a
  // worker's storage would leave one folder for each try.
  std::error_code error;
  fs::directory_iterator entry(last, error);
  if (entry != fs::directory_iterator() && entry->path().filename() == kAttemptFileName &&
      entry.increment(error) == fs::directory_iterator() && !error) {
    unlink((last / kAttemptFileName).c_str());
    rmdir(last.c_str());
  }
  return number;
}

absl::StatusOr<Finding> RunFolder::Run(const BeginHistory& begin) {
  DSV_RETURN_IF_ERROR(CheckPresent(begin.attempt));
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(folder_));
  if (contents.last_attempt > begin.attempt.number) return Finding{Finding::Kind::kSuperseded};
  history_.ResumeFrom(begin.step);
  const fs::path attempt = AttemptPath(folder_, begin.attempt.number);
  untried_.reset();
  // Rewind the history only once per attempt. A second rewind would remove this attempt's steps.
  absl::Status rewound = OpenFile(attempt / kRewoundName, O_RDONLY).status();
  if (rewound.ok()) return Finding{};
  if (!absl::IsNotFound(rewound)) return rewound;

  DSV_RETURN_IF_ERROR(history_.SetAsideAfter(begin.step, attempt / kReplacedName));
  judge_ = {};
  Finding finding{.divergence = ""};
  if (const StoredCheckpoint* const start = FindStep(contents, begin.step)) {
    // A finished run writes no more checkpoints, so delete the surplus old ones now.
    const bool at_end = begin.step == begin.retention.last_step;
    DSV_ASSIGN_OR_RETURN(
        finding, Settle(contents, *start, at_end ? std::optional(begin.retention) : std::nullopt));
  }
  DSV_RETURN_IF_ERROR(WriteFileAtomically(attempt / kRewoundName, ""));
  return finding;
}

absl::StatusOr<Finding> RunFolder::Run(const AddStep& add) {
  DSV_RETURN_IF_ERROR(CheckPresent(add.attempt));
  if (access(AttemptPath(folder_, add.attempt.number + 1).c_str(), F_OK) == 0) {
    return Finding{Finding::Kind::kSuperseded};
  }
  DSV_RETURN_IF_ERROR(history_.Add(add.step, add.time));
  DSV_RETURN_IF_ERROR(judge_.CatchUp(folder_));
  if (untried_ && judge_.last_step() > untried_->step) return Run(AdoptCheckpoint(*untried_));
  return Finding{.divergence = judge_.divergence()};
}

// The heads' statistics are only informative, so a failure here must not delay the next checkpoint.
absl::StatusOr<Finding> RunFolder::Run(const SaveProfile& save) const {
  absl::Status status = CheckPresent(save.attempt);
  if (status.ok()) status = UpdateSparsityProfile(folder_, save.snapshot, save.experts);
  if (!status.ok()) {
    LogWarning("cannot save the heads' profile", {{"job", job_id_}, {"reason", status.message()}});
  }
  return Finding{};
}

absl::StatusOr<Finding> RunFolder::Run(const AdoptCheckpoint& adopt) {
  DSV_RETURN_IF_ERROR(CheckPresent(adopt.attempt));
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(folder_));
  if (contents.last_attempt > adopt.attempt.number) return Finding{Finding::Kind::kSuperseded};
  const StoredCheckpoint* const checkpoint = FindStep(contents, adopt.step);
  // A coordinator that was restored from a backup may ask to adopt an old checkpoint again.
  if (checkpoint == nullptr || contents.linked_step > adopt.step) {
    untried_.reset();
    return Finding{};
  }
  DSV_ASSIGN_OR_RETURN(Finding finding, Settle(contents, *checkpoint, adopt.retention));
  untried_ = judge_.last_step() == adopt.step ? std::optional(adopt) : std::nullopt;
  return finding;
}

absl::StatusOr<Finding> RunFolder::Settle(RunContents contents, const StoredCheckpoint& newest,
                                          const std::optional<Retention>& retention) {
  DSV_RETURN_IF_ERROR(history_.Complete(newest.step, newest.attempt));
  DSV_RETURN_IF_ERROR(judge_.CatchUp(folder_));
  const auto later = [&](const StoredCheckpoint& other) { return other.step > newest.step; };
  std::erase_if(contents.checkpoints, later);
  std::erase_if(contents.leftovers, later);
  const std::vector<Verdict> verdicts = judge_.Judge(contents.checkpoints);
  if (const auto best = FindBest(verdicts)) {
    DSV_RETURN_IF_ERROR(
        LinkCheckpoint(folder_, kBestLinkName, contents.checkpoints[*best].path, warnings_));
  } else {
    UnlinkCheckpoint(folder_, kBestLinkName);
  }
  DSV_RETURN_IF_ERROR(LinkCheckpoint(folder_, kCheckpointLinkName, newest.path, warnings_));

  std::vector<v1::Checkpoint> staying = Describe(contents.checkpoints, verdicts);
  if (retention) {
    const std::vector<bool> kept = retention->Kept(verdicts);
    for (size_t index = kept.size(); index-- > 0;) {
      if (kept[index] || !RemoveUnlessInUse(contents.checkpoints[index])) continue;
      staying.erase(staying.begin() + index);
    }
    for (const StoredCheckpoint& leftover : contents.leftovers) RemoveUnlessInUse(leftover);
  }
  return Finding{.checkpoints = std::move(staying), .divergence = judge_.divergence()};
}

// Writes or removes a file that protects another run's checkpoint from deletion. That run's folder
// may be read-only for us, so a failure does not stop the job.
absl::StatusOr<Finding> RunFolder::Run(const HoldCheckpoint& hold) const {
  const std::string file = absl::StrCat(hold.path, kHoldInfix, job_id_);
  if (!hold.held) {
    unlink(file.c_str());
  } else if (const absl::Status held = WriteFileAtomically(file, folder_.string() + "\n");
             !held.ok()) {
    LogWarning("cannot hold a checkpoint", {{"job", job_id_}, {"reason", held.message()}});
  }
  return Finding{};
}

// If the folder cannot be read now, the job's next SurveyFolder task claims it.
absl::StatusOr<Finding> RunFolder::Run(const ClaimFolder& /*claim*/) {
  if (const auto contents = ReadRunFolder(folder_); contents.ok() && contents->owner == job_id_) {
    claim_ = ClaimAttempt(AttemptPath(folder_, contents->owner_attempt));
  }
  return Finding{};
}

absl::StatusOr<Finding> RunFolder::Run(const CloseFolder& /*close*/) {
  claim_.Reset();
  return Finding{};
}

absl::Status RunFolder::CheckPresent(const AttemptFolderId& attempt) const {
  return CheckAttemptFolder(AttemptPath(folder_, attempt.number), attempt.token);
}

}  // namespace dsv::coordinator
