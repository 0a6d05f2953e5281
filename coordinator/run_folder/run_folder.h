#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "common/run/run_layout.h"
#include "coordinator/run_folder/folder_task.h"
#include "coordinator/run_folder/history.h"

namespace dsv::coordinator {

// All that the coordinator does in one job's output. It goes by what the folder holds, never by
// what the database remembers, and a task may be repeated. Calls block for as long as storage does.
class RunFolder {
 public:
  RunFolder(std::string job_id, const std::filesystem::path& folder);

  FolderResult Do(const FolderTask& task);
  // For a step that is written along with a later one. It touches no file.
  void Defer(const AddStep& add) { history_.Defer(add.step); }

 private:
  absl::StatusOr<Finding> Run(const SurveyFolder& survey);
  absl::StatusOr<Finding> Run(const BeginHistory& begin);
  absl::StatusOr<Finding> Run(const AddStep& add);
  absl::StatusOr<Finding> Run(const AdoptCheckpoint& adopt);
  absl::StatusOr<Finding> Run(const HoldCheckpoint& hold) const;
  static absl::StatusOr<Finding> Run(const CloseFolder& /*close*/) { return Finding{}; }

  absl::StatusOr<int> MakeAttemptFolder(const SurveyFolder& survey, int last_attempt) const;
  absl::Status CheckPresent(const AttemptFolderId& attempt) const;
  absl::Status Link(const std::filesystem::path& checkpoint) const;

  std::string job_id_;
  std::filesystem::path folder_;
  History history_;
};

}  // namespace dsv::coordinator
