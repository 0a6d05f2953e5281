#include "coordinator/run_folder/run_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr char kReplacedName[] = "replaced.jsonl";
constexpr char kRewoundName[] = ".history-rewound";

v1::Checkpoint ToProto(const StoredCheckpoint& stored) {
  v1::Checkpoint checkpoint;
  checkpoint.set_step(stored.step);
  checkpoint.set_path(stored.path.string());
  return checkpoint;
}

// It loses its name first, so that half of one is never taken for a checkpoint.
void Remove(const StoredCheckpoint& checkpoint) {
  fs::path doomed = checkpoint.path;
  std::error_code error;
  if (doomed.extension() != kPartialSuffix) {
    doomed += kPartialSuffix;
    fs::remove_all(doomed, error);
    fs::rename(checkpoint.path, doomed, error);
  }
  if (!error) fs::remove_all(doomed, error);
  if (error) {
    LogWarning("cannot remove a checkpoint",
               {{"path", checkpoint.path.string()}, {"reason", error.message()}});
  }
}

// Of what lies at or before `step`, removes all that is not to stay, and returns the rest.
std::vector<v1::Checkpoint> Prune(const RunContents& contents, int64_t step,
                                  const Retention& retention) {
  std::vector<int64_t> steps;
  for (const StoredCheckpoint& checkpoint : contents.checkpoints) {
    if (checkpoint.step <= step) steps.push_back(checkpoint.step);
  }
  const std::vector<bool> kept = retention.Kept(steps);
  std::vector<v1::Checkpoint> staying;
  for (size_t index = 0; index < steps.size(); ++index) {
    const StoredCheckpoint& checkpoint = contents.checkpoints[index];
    if (kept[index] || checkpoint.held) {
      staying.push_back(ToProto(checkpoint));
    } else {
      Remove(checkpoint);
    }
  }
  for (const StoredCheckpoint& leftover : contents.leftovers) {
    if (leftover.step <= step && !leftover.held) Remove(leftover);
  }
  return staying;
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
  return {task.job_id, task.ticket, finding.status(), std::move(finding).value_or(Finding{})};
}

absl::StatusOr<Finding> RunFolder::Run(const SurveyFolder& survey) {
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(folder_));
  if ((survey.has_trained && !contents.has_attempts) ||
      (survey.has_folder && contents.owner.empty())) {
    return absl::UnavailableError(folder_.string() +
                                  " no longer holds this run: it was deleted or moved, or is not "
                                  "mounted on the coordinator's machine");
  }
  Finding finding{.owner = contents.owner, .checkpoints = std::vector<v1::Checkpoint>()};
  for (const StoredCheckpoint& checkpoint : contents.checkpoints) {
    finding.checkpoints->push_back(ToProto(checkpoint));
  }
  const int64_t linked = contents.linked_step.value_or(0);
  if (!contents.owner.empty() && contents.owner != job_id_ &&
      contents.owner != survey.previous_owner) {
    finding.kind = Finding::Kind::kTaken;
  } else if (linked >= survey.job_steps && FindStep(contents, linked) != nullptr) {
    finding.kind = Finding::Kind::kFinished;
  } else if (contents.checkpoints.empty() && !survey.may_start_again &&
             (survey.expects_checkpoints || (contents.linked_step && contents.owner == job_id_))) {
    finding.kind = Finding::Kind::kCheckpointsGone;
  }
  if (finding.kind != Finding::Kind::kInOrder) return finding;

  // Before anything is made: if they are missing, the output's mount may be too.
  DSV_RETURN_IF_ERROR(CheckInputsReadable(survey.inputs));
  DSV_RETURN_IF_ERROR(CreateFolders(folder_ / "attempts"));
  if (survey.token.empty()) {
    DSV_RETURN_IF_ERROR(CheckWritable(folder_ / "attempts"));
  } else {
    DSV_ASSIGN_OR_RETURN(finding.attempt, MakeAttemptFolder(survey, contents.last_attempt));
  }
  if (contents.checkpoints.empty() && contents.linked_step) {
    unlink((folder_ / kCheckpointLinkName).c_str());
  }
  return finding;
}

absl::StatusOr<int> RunFolder::MakeAttemptFolder(const SurveyFolder& survey,
                                                 int last_attempt) const {
  const fs::path last = AttemptPath(folder_, last_attempt);
  if (CheckAttemptFolder(last, survey.token).ok()) return last_attempt;
  const int number = std::max(survey.least_attempt, last_attempt + 1);
  const fs::path folder = AttemptPath(folder_, number);
  // Of two coordinators that want one number, only one gets it.
  if (mkdir(folder.c_str(), 0777) != 0) return FileError("create the folder", folder);
  absl::Status labelled = WriteAttemptLabel(folder, {job_id_, survey.token});
  if (labelled.ok()) labelled = SyncPath(folder.parent_path());
  if (!labelled.ok()) {
    rmdir(folder.c_str());
    return labelled;
  }
  // A job that waits for a worker's storage would otherwise leave a folder for each try.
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
  history_.GoOnFrom(begin.step);
  const fs::path attempt = AttemptPath(folder_, begin.attempt.number);
  if (begin.attempt.token.empty()) return Finding{};
  // A second rewind would take this attempt's own steps for an earlier one's.
  absl::Status rewound = OpenFile(attempt / kRewoundName, O_RDONLY).status();
  if (rewound.ok()) return Finding{};
  if (!absl::IsNotFound(rewound)) return rewound;

  DSV_RETURN_IF_ERROR(history_.SetAsideAfter(begin.step, attempt / kReplacedName));
  Finding finding;
  if (const StoredCheckpoint* const start = FindStep(contents, begin.step)) {
    DSV_RETURN_IF_ERROR(history_.Complete(begin.step, start->attempt));
    DSV_RETURN_IF_ERROR(Link(start->path));
    // Only a run that has reached its end will write no checkpoint that does this.
    if (begin.step == begin.retention.last_step) {
      finding.checkpoints = Prune(contents, begin.step, begin.retention);
    }
  }
  DSV_RETURN_IF_ERROR(WriteFileAtomically(attempt / kRewoundName, ""));
  return finding;
}

absl::StatusOr<Finding> RunFolder::Run(const AddStep& add) {
  DSV_RETURN_IF_ERROR(CheckPresent(add.attempt));
  DSV_RETURN_IF_ERROR(history_.Add(add.step, add.time));
  return Finding{};
}

absl::StatusOr<Finding> RunFolder::Run(const AdoptCheckpoint& adopt) {
  DSV_RETURN_IF_ERROR(CheckPresent(adopt.attempt));
  DSV_ASSIGN_OR_RETURN(const RunContents contents, ReadRunFolder(folder_));
  if (contents.last_attempt > adopt.attempt.number) return Finding{Finding::Kind::kSuperseded};
  const StoredCheckpoint* const checkpoint = FindStep(contents, adopt.step);
  // A coordinator with an old database repeats what was done long ago.
  if (checkpoint == nullptr || contents.linked_step > adopt.step) return Finding{};
  DSV_RETURN_IF_ERROR(history_.Complete(adopt.step, checkpoint->attempt));
  DSV_RETURN_IF_ERROR(Link(checkpoint->path));
  return Finding{.checkpoints = Prune(contents, adopt.step, adopt.retention)};
}

// A run that this job may only read cannot be held, which is no reason to refuse the job.
absl::StatusOr<Finding> RunFolder::Run(const HoldCheckpoint& hold) const {
  const fs::path checkpoint = hold.path;
  if (!StepOfCheckpoint(checkpoint) || checkpoint.parent_path().filename() != "checkpoints") {
    return Finding{};
  }
  const std::string file = absl::StrCat(hold.path, kHoldInfix, job_id_);
  if (!hold.held) {
    unlink(file.c_str());
  } else if (const absl::Status held = WriteFileAtomically(file, folder_.string() + "\n");
             !held.ok()) {
    LogWarning("cannot hold a checkpoint", {{"job", job_id_}, {"reason", held.message()}});
  }
  return Finding{};
}

absl::Status RunFolder::CheckPresent(const AttemptFolderId& attempt) const {
  const fs::path folder = AttemptPath(folder_, attempt.number);
  if (!attempt.token.empty()) return CheckAttemptFolder(folder, attempt.token);
  return access(folder.c_str(), F_OK) == 0 ? absl::OkStatus() : FileError("reach", folder);
}

absl::Status RunFolder::Link(const fs::path& checkpoint) const {
  const fs::path draft = folder_ / ".checkpoint.new";
  unlink(draft.c_str());
  if (symlink(checkpoint.lexically_relative(folder_).c_str(), draft.c_str()) == 0) {
    return RenameDurably(draft, folder_ / kCheckpointLinkName);
  }
  // Some mounts of object stores have no links, and waiting would not give them any.
  const bool unsupported = errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP;
  absl::Status error = FileError("make the link", folder_ / kCheckpointLinkName);
  if (!unsupported) return error;
  LogWarning(std::string(error.message()), {{"job", job_id_}});
  return absl::OkStatus();
}

}  // namespace dsv::coordinator
