#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dsv/v1/job_spec.pb.h"

// Reads, completes and checks job specs. A key is a field of JobSpec or of a message within it, and
// its default and bounds are its KeyRule option: adding a key needs no change here. Every refusal
// is INVALID_ARGUMENT, and names the key, its value and what is allowed.
namespace dsv {

// Reads a job file, and makes its paths absolute from the file's folder. Fills in no defaults.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::filesystem::path& file);

// Parses a job file's text. Relative paths start from `base`. Without a base, paths stay as they
// were written and no file is looked at.
absl::StatusOr<v1::JobSpec> ParseJobYaml(std::string_view yaml,
                                         const std::optional<std::filesystem::path>& base);

// Applies "a.b=c". The value is taken literally, unless it is a YAML list, mapping or quoted
// string. An empty value removes the key. A relative path starts from `base`.
absl::Status SetJobKey(std::string_view assignment, const std::filesystem::path& base,
                       v1::JobSpec& spec);

// Returns `datasets`, or `data` as a list of one. A dataset with no trigger phrase gets the job's.
std::vector<v1::DatasetSpec> DatasetsOf(const v1::JobSpec& spec);

// Returns `optimizer.learning_rate` or the model's default. The model's sizes must be filled in.
double PeakLearningRate(const v1::JobSpec& job);

// Sets every absent key that has a default.
void FillJobDefaults(v1::JobSpec& spec);

// Checks each key that is present, by itself.
absl::Status CheckJobKeys(const v1::JobSpec& spec);

// Checks each key, and the keys that must agree. Expects defaults filled in. Reads no files.
absl::Status CheckJobSpec(const v1::JobSpec& spec);

// FillJobDefaults, then CheckJobSpec.
absl::StatusOr<v1::JobSpec> CompleteJobSpec(v1::JobSpec spec);

// Returns the text of a job file that parses back to `spec`.
std::string JobSpecToYaml(const v1::JobSpec& spec);

// INVALID_ARGUMENT unless the patch size is absent or has three sides.
absl::Status CheckPatchSize(const v1::ModelSpec& spec);

}  // namespace dsv
