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

// How to meet a request without losing work.
struct Continuation {
  bool same_job = false;   // The earlier job goes on, or has already finished.
  std::string checkpoint;  // Otherwise a new job starts from this, or afresh if it is empty.
};

// `job` is the folder's newest job, and `earlier` what was asked of it. FAILED_PRECONDITION, with
// the key and both values, if `request` does not fit that job's checkpoint.
absl::StatusOr<Continuation> PlanContinuation(const v1::Job& job,
                                              const std::optional<RunRequest>& earlier,
                                              const RunRequest& request);

}  // namespace dsv::client
