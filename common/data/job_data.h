// The prepared folders that a job draws from.

#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/data/manifest.h"

namespace dsv {

namespace v1 {
class JobSpec;
}  // namespace v1

struct Dataset {
  std::filesystem::path folder;
  Manifest manifest;
  std::shared_ptr<const ClipList> clips;
  int64_t weight = 1;  // The dataset's share of the samples is this over the sum of all weights.
};

struct JobData {
  std::vector<Dataset> datasets;
  // A summary of all datasets together, with absolute paths. Its `training_draws` is the number of
  // clips in one epoch of the job.
  Manifest summary;
};

// Opens the datasets of a validated spec. It opens the versions that `fingerprint` (an earlier
// `summary.fingerprint`) names if they still exist, and otherwise the newest versions.
absl::StatusOr<JobData> ReadJobData(const v1::JobSpec& spec, const std::string& fingerprint = "");

// Checks that some of the clips can be read, and returns only the data's summary, which takes
// little memory. The coordinator calls it before it accepts a job.
absl::StatusOr<Manifest> InspectJobData(const v1::JobSpec& spec);

// Converts the spec's `epochs`, if set, to a number of steps.
absl::Status ResolveEpochs(const Manifest& summary, v1::JobSpec& spec);

// Marks these versions of the data as used by the run, so that `dsv prepare --prune` keeps them.
absl::Status HoldJobData(const JobData& data, const std::filesystem::path& run_folder);
void ReleaseJobData(const JobData& data, const std::filesystem::path& run_folder);

}  // namespace dsv
