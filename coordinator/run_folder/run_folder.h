#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/run/run_judge.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "coordinator/run_folder/folder_task.h"
#include "coordinator/run_folder/history.h"

namespace dsv::coordinator {

// Does all of the coordinator's work in one job's output folder. It trusts the folder's contents,
// never the database, and every task is safe to repeat. Calls block if the storage does.
class RunFolder {
 public:
  RunFolder(std::string job_id, const std::filesystem::path& folder);

  FolderResult Do(const FolderTask& task);
  // Buffers a step, to be written with a later one. It touches no file.
  void Defer(const AddStep& add) { history_.Defer(add.step); }

 private:
  absl::StatusOr<Finding> Run(const SurveyFolder& survey);
  absl::StatusOr<Finding> Run(const BeginHistory& begin);
  absl::StatusOr<Finding> Run(const AddStep& add);
  absl::StatusOr<Finding> Run(const AdoptCheckpoint& adopt);
  absl::StatusOr<Finding> Run(const HoldCheckpoint& hold) const;
  absl::StatusOr<Finding> Run(const SaveProfile& save) const;
  absl::StatusOr<Finding> Run(const ClaimFolder& claim);
  absl::StatusOr<Finding> Run(const CloseFolder& close);

  bool IsTaken(const RunContents& contents, const SurveyFolder& survey) const;
  absl::StatusOr<int> MakeAttemptFolder(const SurveyFolder& survey, int last_attempt) const;
  absl::Status CheckPresent(const AttemptFolderId& attempt) const;
  // Makes `newest` the run's newest checkpoint: it completes the history and sets the links. With a
  // `retention`, it also removes the older checkpoints that it does not keep.
  absl::StatusOr<Finding> Settle(RunContents contents, const StoredCheckpoint& newest,
                                 const std::optional<Retention>& retention);

  std::string job_id_;
  std::filesystem::path folder_;
  History history_;
  RunJudge judge_;
  UniqueFd claim_;
  // A task to repeat once the next step's loss shows whether its checkpoint has diverged.
  std::optional<AdoptCheckpoint> untried_;
  std::vector<std::string> warnings_;  // For the next result.
};

}  // namespace dsv::coordinator
