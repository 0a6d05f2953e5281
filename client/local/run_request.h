#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dsv/v1/job_service.pb.h"

// What `dsv train` remembers of a run, and what it does when it is run on the same folder again.
namespace dsv::client {

// What one `dsv train` asked for.
struct RunRequest {
  v1::JobSpec spec;  // Its `data` is as the user gave it, so it may be raw videos.
  // The values of the options for `dsv prepare`, by name: "--frames", "--model" and so on.
  std::map<std::string, std::string> prepare_options;
};

// Makes a path absolute, and returns a Hugging Face model's name unchanged.
std::string LocateModel(const std::string& name_or_path);

// Sets the keys that have defaults. That includes the preset, so that a run keeps its model when it
// moves to another kind of device.
void FillRequestDefaults(v1::JobSpec& spec);

// Where a run's folder keeps its request.
std::filesystem::path RequestFile(const std::filesystem::path& run);

absl::Status SaveRunRequest(const RunRequest& request, const std::filesystem::path& file);
// Returns nullopt if the file does not exist.
absl::StatusOr<std::optional<RunRequest>> LoadRunRequest(const std::filesystem::path& file);

// The job keys and the options for `dsv prepare` whose values differ.
std::vector<v1::SettingChange> ChangesBetween(const RunRequest& before, const RunRequest& now);

// Returns FAILED_PRECONDITION, naming the key and both values, if `now` has a different seed,
// model, LoRA or data from `before`. Files that have only moved do not count as a change.
absl::Status CheckSameRun(const RunRequest& before, const RunRequest& now);

// What an earlier `dsv train` left in the folder and its cluster. Any part may be missing.
struct EarlierRun {
  std::optional<v1::Checkpoint> checkpoint;  // The newest in the folder.
  std::optional<RunRequest> request;
  std::optional<v1::Job> job;
};

// How to carry out a request without losing the folder's earlier work.
struct Continuation {
  bool finished = false;   // There is nothing to do.
  bool same_job = false;   // The earlier job is resumed.
  std::string checkpoint;  // Otherwise a new job starts from this; empty means from scratch.
};

// FAILED_PRECONDITION if `request` changes the settings of a run that has no steps left.
absl::StatusOr<Continuation> PlanContinuation(const EarlierRun& earlier, const RunRequest& request);

}  // namespace dsv::client
