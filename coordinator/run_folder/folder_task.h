// The tasks that the coordinator runs in a job's output folder, and their results. Each attempt
// (one launch of the job) has a numbered subfolder there.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/run_folder/retention.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::coordinator {

// Finds out whether the job can run, and from which checkpoint.
struct SurveyFolder {
  std::string previous_owner;  // See JobRecord for these three.
  int earlier_attempts = 0;
  bool has_folder = false;
  bool has_trained = false;  // Jobs from release 0.1.0 set this without `has_folder`.
  bool resumes = false;      // The job names a checkpoint to resume from.
  bool expects_checkpoints = false;
  bool may_start_again = false;
  int64_t job_steps = 0;
  std::vector<std::string> inputs;  // Paths that must be readable.
  // If this is set, the task also creates an attempt's folder, numbered `least_attempt` or higher.
  std::string token;
  int least_attempt = 0;
};

// Identifies an attempt's folder by the number and the token that its ranks were given.
struct AttemptFolderId {
  int number = 0;
  std::string token;
};

// The ranks resume from `step`. Completes the metrics up to it, and archives the later ones.
struct BeginHistory {
  AttemptFolderId attempt;
  int64_t step = 0;
  Retention retention;
};

struct AddStep {
  AttemptFolderId attempt;
  v1::StepMetrics step;
  absl::Time time;
};

// Makes the metrics up to `step` durable, links that step's checkpoint, and prunes older ones.
struct AdoptCheckpoint {
  AttemptFolderId attempt;
  int64_t step = 0;
  Retention retention;
};

// Protects another run's checkpoint from removal, or releases it.
struct HoldCheckpoint {
  std::string path;
  bool held = false;
};

// Saves per-head statistics as the run's sparsity profile, which `dsv sparsity` shows.
struct SaveProfile {
  AttemptFolderId attempt;
  v1::SparsitySnapshot snapshot;
  int experts = 1;
};

// Keeps other jobs out of a folder that the job used before this coordinator started.
struct ClaimFolder {};

// Releases the folder when the job has ended. Failed tasks are no longer retried.
struct CloseFolder {};

struct FolderTask {
  std::string job_id;
  std::string output;
  int64_t ticket = 0;  // A sequence number, which increases with each task.
  std::variant<SurveyFolder, BeginHistory, AddStep, AdoptCheckpoint, HoldCheckpoint, SaveProfile,
               ClaimFolder, CloseFolder>
      work;
};

// What a task found in the folder.
struct Finding {
  enum class Kind {
    kInOrder,
    kFinished,         // The folder has the checkpoint of the job's last step.
    kTaken,            // Another job, `owner`, has since used the folder.
    kCheckpointsGone,  // It had checkpoints, and has none now.
    kSuperseded,       // A later attempt than the task's has a folder there.
  };

  Kind kind = Kind::kInOrder;
  std::string owner;
  int attempt = 0;  // The number of the attempt folder that a survey created.
  // Oldest first, up to the task's step. Absent if the task did not look.
  std::optional<std::vector<v1::Checkpoint>> checkpoints;
  std::optional<std::string> divergence;  // See v1::Job. Absent if the task did not look.
};

struct FolderResult {
  std::string job_id;
  int64_t ticket = 0;
  // A failed task is retried, unless it is a survey.
  absl::Status status;
  Finding finding;
  std::vector<std::string> warnings;
};

}  // namespace dsv::coordinator
