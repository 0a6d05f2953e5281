// What a job asks to have done in its run's folder, and what it hears back.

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

// Finds out whether the job can run, and from where.
struct SurveyFolder {
  std::string previous_owner;  // See JobRecord for these two.
  bool has_folder = false;
  bool has_trained = false;  // Perhaps under 0.1.0, which labelled no folders.
  bool expects_checkpoints = false;
  bool may_start_again = false;
  int64_t job_steps = 0;
  std::vector<std::string> inputs;  // Paths that must be readable.
  // With a token, it also makes an attempt's folder, numbered `least_attempt` or higher.
  std::string token;
  int least_attempt = 0;
};

// An attempt's folder, as its ranks were told of it.
struct AttemptFolderId {
  int number = 0;
  std::string token;  // Empty for an attempt that 0.1.0 started.
};

// The ranks go on from `step`: earlier history is completed, and later history set aside.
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

// Makes the history up to `step` durable, links that checkpoint, and removes those it replaces.
struct AdoptCheckpoint {
  AttemptFolderId attempt;
  int64_t step = 0;
  Retention retention;
};

// Keeps another run's checkpoint from being removed, or lets it go.
struct HoldCheckpoint {
  std::string path;
  bool held = false;
};

// The job has ended, so nothing is tried again.
struct CloseFolder {};

struct FolderTask {
  std::string job_id;
  std::string output;
  int64_t ticket = 0;  // Rises with each task.
  std::variant<SurveyFolder, BeginHistory, AddStep, AdoptCheckpoint, HoldCheckpoint, CloseFolder>
      work;
};

// What a folder turned out to hold.
struct Finding {
  enum class Kind {
    kInOrder,
    kFinished,         // The job's last step has been adopted there.
    kTaken,            // The job `owner` has used it since.
    kCheckpointsGone,  // It had checkpoints, and has none now.
    kSuperseded,       // A later attempt than the task's has a folder there.
  };

  Kind kind = Kind::kInOrder;
  std::string owner;
  int attempt = 0;  // The folder that a survey made.
  // Oldest first, up to the task's step. Absent if the task did not look.
  std::optional<std::vector<v1::Checkpoint>> checkpoints;
};

struct FolderResult {
  std::string job_id;
  int64_t ticket = 0;
  // After an error a survey is over, and any other task is tried again.
  absl::Status status;
  Finding finding;
};

}  // namespace dsv::coordinator
