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

// All that the coordinator does in one job's output. It goes by what the folder holds, never by
// what the database remembers, and a task may be repeated. Calls block for as long as storage does.
class RunFolder {
 public:
  RunFolder(std::string job_id, const std::filesystem::path& folder);

  FolderResult Do(const FolderTask& task);
  // Remembers a step, which is then written along with a later one. It touches no file.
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
  // Makes `newest` the run's newest checkpoint: it completes the history and sets the links. With
  // a `retention`, it also removes the older checkpoints that are not to stay.
  absl::StatusOr<Finding> Settle(RunContents contents, const StoredCheckpoint& newest,
                                 const std::optional<Retention>& retention);

  std::string job_id_;
  std::filesystem::path folder_;
  History history_;
  RunJudge judge_;
  UniqueFd claim_;
  // An adoption to repeat once the next step has shown whether its checkpoint is sound.
  std::optional<AdoptCheckpoint> untried_;
  std::vector<std::string> warnings_;  // For the next result.
};

}  // namespace dsv::coordinator
