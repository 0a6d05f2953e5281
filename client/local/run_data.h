// Prepares the raw videos given to `dsv train`, and stores the result in the run's folder.

#pragma once

#include <absl/status/status.h>

#include <filesystem>

#include "client/local/run_request.h"

namespace dsv::client {

// Whether `data` was written by `dsv prepare`, rather than being videos.
bool IsPrepared(const std::filesystem::path& data);
bool IsAllPrepared(const v1::JobSpec& spec);

// INVALID_ARGUMENT if a dataset is missing, unless the run has already prepared that dataset.
absl::Status CheckDataExists(const v1::JobSpec& spec);

// Returns `spec` with each raw dataset replaced by the folder that it is prepared into.
v1::JobSpec WithPreparedData(v1::JobSpec spec);

// Prepares the raw datasets of a new run, or of one whose inputs may change. A resumed run
// (`goes_on`) otherwise keeps its prepared data, and gets a warning if the videos have changed.
absl::Status UpdateData(const RunRequest& request, bool goes_on, bool json);

}  // namespace dsv::client
