#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dsv/v1/job_service.pb.h"

// What `dsv train` does with a folder in which it has run before.
namespace dsv::client {

// What one `dsv train` asked for.
struct RunRequest {
  v1::JobSpec spec;  // With defaults filled in. Its `data` is as given, so it may be raw videos.
  std::vector<std::string> prepare_options;
};

absl::Status SaveRunRequest(const RunRequest& request, const std::filesystem::path& file);
// nullopt if there is no such file.
absl::StatusOr<std::optional<RunRequest>> LoadRunRequest(const std::filesystem::path& file);

// What the folder and its cluster hold. Any part may be missing.
struct EarlierRun {
  std::optional<v1::Checkpoint> checkpoint;  // The newest in the folder.
  std::optional<RunRequest> request;
  std::optional<v1::Job> job;
};

// How to meet a request without losing work.
struct Continuation {
  bool finished = false;   // There is nothing to do.
  bool same_job = false;   // The earlier job goes on.
  std::string checkpoint;  // Otherwise a new job starts from this, or afresh if it is empty.
};

// FAILED_PRECONDITION, with the key and both values, if `request` does not fit the checkpoint.
absl::StatusOr<Continuation> PlanContinuation(const EarlierRun& earlier, const RunRequest& request);

}  // namespace dsv::client
